// The sums of a tile, in the registers of its multiplying warps.
#pragma once

#include <cfloat>

#include "backend/cuda/kernels/tile_shape.cuh"

namespace ortmlx::cuda {

template <class Shape>
class TileSums {
  using T = typename Shape::T;
  static constexpr bool kIsSingle = std::is_same_v<T, float>;

 public:
  static constexpr bool kByGroups = kHasWarpGroups && !kIsSingle;
  // How many earlier stages may still be in use when finish_stage() returns.
  static constexpr int kInFlight = kByGroups && Shape::kStages > 3 ? 1 : 0;

  // A group's first product overwrites the sums. Zeroing them would make the compiler serialise all products.
  ORTMLX_DEVICE TileSums() {
    if constexpr (!kByGroups) {
#pragma unroll
      for (float& sum : sums_) sum = 0;
    }
  }

  // The warps may do other work between these two.
  ORTMLX_DEVICE void start_stage(int stage) {
    if constexpr (kByGroups) multiply_as_group(stage);
  }

  ORTMLX_DEVICE void finish_stage(int stage, bool allow_tf32) {
    if constexpr (kByGroups) await_products<kInFlight>();
    else multiply_as_warp(stage, allow_tf32);
  }

  // Writes the sums over the stages, once all multiplying warps have done with those.
  template <class Work>
  ORTMLX_DEVICE void store(Work once_stages_are_free) {
    if constexpr (kByGroups) {
      await_products<0>();
      pin();
    }
    asm volatile("bar.sync 1, %0;" ::"n"(Shape::kMultipliers) : "memory");
    once_stages_are_free();
    const int lane = threadIdx.x % kWarp;
    float* own = shared_memory<float>() + (threadIdx.x / kWarp * 16 + lane / 4) * Shape::kSumStride + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      *reinterpret_cast<float2*>(own + i % 4 * 4 * Shape::kSumStride + i / 4 * 8) = {sums_[i], sums_[i + 1]};
    }
  }

 private:
  static constexpr int kRows = Shape::kRows;
  static constexpr int kColumns = Shape::kColumns;
  static constexpr int kSums = kColumns / 2;

  // Keeps the compiler from moving its own use of the sums across this point.
  ORTMLX_DEVICE void pin() {
#pragma unroll
    for (float& sum : sums_) asm volatile("" : "+f"(sum)::"memory");
  }

  template <int kPending>
  static ORTMLX_DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  ORTMLX_DEVICE void multiply_as_group(int stage) {
    constexpr int kWidth = kColumns < 128 ? kColumns : 128;
    const uint64_t first_row = swizzled_rows(Shape::address(0, 0, 0)) + stage * (Shape::kStageBytes / kVectorBytes);
    const uint64_t left = first_row + own_rows_ * kVectorsPerRow;
    const uint64_t right = first_row + kRows * kVectorsPerRow;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int vector = 0; vector < kVectorsPerRow; vector += 2) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kWidth) {
        group_multiply<T, kWidth>(sums_ + column / 2, left + vector, right + column * kVectorsPerRow + vector,
                                  vector == 0 ? has_sums_ : 1);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    has_sums_ = 1;
  }

  // What TF32 drops of each float, rounded to TF32 in turn.
  static ORTMLX_DEVICE Fragments remainders(const Fragments& whole) {
    Fragments rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rest.at[i] = __float_as_uint(__uint_as_float(whole.at[i]) - __uint_as_float(whole.at[i] & 0xFFFFE000U)) + 0x1000U;
    }
    return rest;
  }

  // Calls use(index of the sums, left, right) for each 16 columns and 32 bytes of depth.
  template <class Use>
  ORTMLX_DEVICE void for_each_fragment(int stage, Use use) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int vector = 0; vector < kVectorsPerRow; vector += 2) {
      const Fragments left =
          load_fragments(Shape::address(stage, threadIdx.x / kWarp * 16 + lane % 16, vector + lane / 16));
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        use(column / 2, left,
            load_fragments(Shape::address(stage, kRows + column + lane / 16 * 8 + lane % 8, vector + lane / 8 % 2)));
      }
    }
  }

  static ORTMLX_DEVICE void add_product(float* sums, const Fragments& left, const Fragments& right) {
    warp_multiply<T>(sums, left, right.at[0], right.at[1]);
    warp_multiply<T>(sums + 4, left, right.at[2], right.at[3]);
  }

  ORTMLX_DEVICE void multiply_as_warp(int stage, bool allow_tf32) {
    if (!kIsSingle || allow_tf32) {
      for_each_fragment(stage,
                        [&](int i, const auto& left, const auto& right) { add_product(sums_ + i, left, right); });
    } else if constexpr (kIsSingle) {
      // Three TF32 products give float32's accuracy. Tensor cores truncate their sums, so those stay short.
      float leading[kSums] = {};
      float trailing[kSums] = {};
      for_each_fragment(stage, [&](int i, const auto& left, const auto& right) {
        add_product(trailing + i, remainders(left), right);
        add_product(leading + i, left, right);
        add_product(trailing + i, left, remainders(right));
      });
      // An infinite factor makes NaN of the correction, but must leave the leading term as it is.
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] += leading[i] + fmaxf(trailing[i], -FLT_MAX);
    }
  }

  float sums_[kSums];
  int has_sums_ = 0;
  int own_rows_ = kRows == 64 ? 0 : __shfl_sync(kWholeWarp, threadIdx.x / 128 * 64, 0);  // The first of the group's.
};

}  // namespace ortmlx::cuda
