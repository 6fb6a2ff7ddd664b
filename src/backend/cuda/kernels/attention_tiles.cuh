// Half-precision attention over tiles in shared memory, with the scores and a running softmax in registers.
#pragma once

#include "backend/cuda/kernels/running_softmax.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {

// Heads are padded with zeros to kHead. Either the warps take different queries, or they take the same queries and
// `kKeyWarps` different shares of the keys.
template <class T, int kHead, int kKeyWarps, int kKeysOfWarp = kKeyWarps == 1 ? 64 : 32>
class AttentionTiles {
 public:
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kWarpQueries = 16;
  static constexpr int kQueries = kWarpQueries * kWarps / kKeyWarps;
  static constexpr int kWarpKeys = kKeysOfWarp;
  static constexpr int kStageKeys = kWarpKeys * kKeyWarps;
  static constexpr int kStride = kHead + 8;

  // Shared memory holds the queries, then two stages of keys followed by their values.
  static constexpr int kRows = kQueries + 4 * kStageKeys;
  static constexpr int kRowBytes = kStride * sizeof(T);

  using Scores = float[kWarpKeys / 2];

  static ORTMLX_DEVICE int lane() { return threadIdx.x % kWarp; }
  static ORTMLX_DEVICE int key_warp() { return threadIdx.x / kWarp % kKeyWarps; }
  static ORTMLX_DEVICE int warp_query() { return threadIdx.x / kWarp / kKeyWarps * kWarpQueries; }
  static ORTMLX_DEVICE int keys_row(int key) { return kQueries + key / kStageKeys % 2 * 2 * kStageKeys; }

  // Which of the warp's queries and keys a thread's score `i` belongs to.
  static ORTMLX_DEVICE int query_of(int i) { return lane() / 4 + i / 2 % 2 * 8; }
  static ORTMLX_DEVICE int key_of(int i) { return lane() % 4 * 2 + i / 4 * 8 + i % 2; }

  // Starts to fill kCount rows with `count` rows of `length` elements, and zeros.
  template <int kCount>
  static ORTMLX_DEVICE void copy_rows(int to, const T* from, int64_t stride, int count, int length) {
    constexpr int kVectors = kHead / kVector<T>;
    const int column = threadIdx.x % kVectors * kVector<T>;
#pragma unroll
    for (int pass = 0; pass < kCount; pass += kThreads / kVectors) {
      const int row = pass + threadIdx.x / kVectors;
      const int bytes = row < count && column < length ? kVectorBytes : 0;
      if (row < kCount) copy_async(address(to + row, column), from + row * stride + column, bytes);
    }
  }

  // Takes in the warp's share of the stage at `stage_row`. `adjust` turns products into scores.
  template <class Adjust>
  ORTMLX_DEVICE void attend(int stage_row, Adjust adjust) {
    const int row = stage_row + key_warp() * kWarpKeys;
    Scores scores = {};
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      const Fragments queries = load_fragments(address(warp_query() + lane() % 16, column + lane() / 16 * 8));
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        const Fragments keys =
            load_fragments(address(row + key + lane() / 16 * 8 + lane() % 8, column + lane() / 8 % 2 * 8));
        warp_multiply<T>(scores + key / 2, queries, keys.at[0], keys.at[1]);
        warp_multiply<T>(scores + key / 2 + 4, queries, keys.at[2], keys.at[3]);
      }
    }

    adjust(scores);
    float peaks[2] = {peaks_[0], peaks_[1]};
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], scores[i]);
    float shifts[2];
    float fades[2];
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      for (int step = 1; step < 4; step *= 2) {
        peaks[upper] = fmaxf(peaks[upper], __shfl_xor_sync(kWholeWarp, peaks[upper], step));
      }
      shifts[upper] = peaks[upper] == -INFINITY ? 0 : peaks[upper];  // Or the weights would be NaN.
      fades[upper] = exponential(peaks_[upper] - shifts[upper]);
      peaks_[upper] = peaks[upper];
      totals_[upper] *= fades[upper];
    }
#pragma unroll
    for (int i = 0; i < kHead / 2; ++i) sums_[i] *= fades[i / 2 % 2];

#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Pack<float, 8> weights;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weights.at[i] = exponential(scores[key / 2 + i] - shifts[i / 2 % 2]);
        totals_[i / 2 % 2] += weights.at[i];
      }
      const auto rounded = converted<T>(weights);
      const auto left = read_pack<Fragments>(&rounded);
#pragma unroll
      for (int column = 0; column < kHead; column += 16) {
        const Fragments values =
            load_transposed_fragments(address(row + kStageKeys + key + lane() % 16, column + lane() / 16 * 8));
        warp_multiply<T>(sums_ + column / 2, left, values.at[0], values.at[1]);
        warp_multiply<T>(sums_ + column / 2 + 4, left, values.at[2], values.at[3]);
      }
    }
  }

  // Calls use(query, column, running) for each eight results of the block's first `queries`.
  template <class Use>
  ORTMLX_DEVICE void finish(int queries, int width, Use use) {
    // Each warp leaves rows of sums followed by their peak and total.
    float* parts = shared_memory<float>();
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      float* row = parts + (key_warp() * kQueries + warp_query() + lane() / 4 + 8 * upper) * kStride;
#pragma unroll
      for (int i = 2 * upper; i < kHead / 2; i += 4) {
        *reinterpret_cast<float2*>(row + i / 4 * 8 + lane() % 4 * 2) = {sums_[i], sums_[i + 1]};
      }
      for (int step = 1; step < 4; step *= 2) totals_[upper] += __shfl_xor_sync(kWholeWarp, totals_[upper], step);
      if (lane() % 4 == 0) *reinterpret_cast<float2*>(row + kHead) = {peaks_[upper], totals_[upper]};
    }
    __syncthreads();

    for (int item = threadIdx.x; item < kQueries * kHead / 8; item += kThreads) {
      const int query = item / (kHead / 8);
      const int column = item % (kHead / 8) * 8;
      if (query >= queries || column >= width) continue;
      const auto part = [&](int warp) {
        const float* row = parts + (warp * kQueries + query) * kStride;
        return Running<8>{read_pack<Pack<float, 8>>(row + column), row[kHead], row[kHead + 1]};
      };
      Running<8> running = part(0);
#pragma unroll
      for (int warp = 1; warp < kKeyWarps; ++warp) running.merge(part(warp));
      use(query, column, running);
    }
  }

 private:
  static ORTMLX_DEVICE uint32_t address(int row, int column) {
    return shared_address(shared_memory<T>()) + (row * kStride + column) * sizeof(T);
  }

  float sums_[kHead / 2] = {};
  float peaks_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};
};

}  // namespace ortmlx::cuda
