// The weighted sums of a softmax over some of the keys, and how the blocks that share a query put theirs together.
#pragma once

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {

ORTMLX_DEVICE float exponential(float x) { return power_of_two(x * 1.44269504F); }

// A part that has seen no key has a peak of minus infinity, and weighs nothing.
ORTMLX_DEVICE float fade(float from, float to) { return from == -INFINITY ? 0 : exponential(from - to); }

// For kCount neighbouring elements of one query's result.
template <int kCount>
struct Running {
  Pack<float, kCount> sums{};
  float peak = -INFINITY, total = 0;

  ORTMLX_DEVICE void merge(const Running& other) {
    const float top = fmaxf(peak, other.peak);
    const float own_weight = fade(peak, top);
    const float other_weight = fade(other.peak, top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.at[i] = sums.at[i] * own_weight + other.sums.at[i] * other_weight;
    total = total * own_weight + other.total * other_weight;
    peak = top;
  }

  template <class T>
  ORTMLX_DEVICE Pack<T, kCount> result(bool zero_if_undefined) const {
    if (zero_if_undefined && !(total > 0)) return {};
    const float gain = 1 / total;
    Pack<T, kCount> y;
#pragma unroll
    for (int i = 0; i < kCount; ++i) y.at[i] = static_cast<T>(sums.at[i] * gain);
    return y;
  }
};

// The scratch of one query: for each block, `size` sums and then their peak and total.
struct Parts {
  float* memory;
  int size;

  template <int kCount>
  ORTMLX_DEVICE void write(int part, int column, const Running<kCount>& running) const {
    float* row = memory + part * floats_in_part(size);
    move_pack<Pack<float, kCount>>(row + column, &running.sums);
    if (column == 0) *reinterpret_cast<float2*>(row + size) = {running.peak, running.total};
  }

  // Always in the same order, whichever block finished last.
  ORTMLX_DEVICE Running<4> merged(int count, int column) const {
    constexpr int kAtOnce = 8;
    Running<4> running;
    for (int first = 0; first < count; first += kAtOnce) {
      float4 sums[kAtOnce];
      float2 weights[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* row = memory + min(first + i, count - 1) * floats_in_part(size);
        sums[i] = __ldcg(reinterpret_cast<const float4*>(row + column));
        weights[i] = __ldcg(reinterpret_cast<const float2*>(row + size));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) running.merge({read_pack<Pack<float, 4>>(&sums[i]), weights[i].x, weights[i].y});
      }
    }
    return running;
  }
};

// True in the last of `count` blocks to come here, which then sees what all have written. It resets the counter.
ORTMLX_DEVICE bool arrives_last(unsigned* counter, int count) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(counter, count - 1) == count - 1;
    __threadfence();
  }
  return __syncthreads_or(is_last) != 0;
}

}  // namespace ortmlx::cuda
