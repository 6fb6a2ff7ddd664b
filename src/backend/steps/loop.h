// The strided core: a nest of loops over several operands at once. Shared by CPU and CUDA kernels.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ORTMLX_ANYWHERE __host__ __device__ __forceinline__
#else
#define ORTMLX_ANYWHERE inline __attribute__((always_inline))
#endif

namespace ortmlx::steps {

// Counted after adjacent axes are merged, so only unusual permutations come near it.
constexpr int kMaxRank = 12;

// Of numbers that are not negative. Division is several times quicker in 32 bits, above all on a GPU.
ORTMLX_ANYWHERE int64_t quotient(int64_t a, int64_t b) {
  return ((a | b) >> 32) == 0 ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b;
}

template <int kOperands>
struct Offsets {
  int64_t of[kOperands];
};

// Outermost axis first; the rank is at least 1. Strides count elements and may be zero or negative.
template <int kOperands>
struct Loop {
  int rank;
  int64_t count;
  int64_t shape[kMaxRank];
  int64_t strides[kOperands][kMaxRank];

  ORTMLX_ANYWHERE int64_t inner_size() const { return shape[rank - 1]; }
  ORTMLX_ANYWHERE int64_t inner_stride(int operand) const { return strides[operand][rank - 1]; }

  // Where each operand is at step `index` of the loops over the first `axes` axes.
  ORTMLX_ANYWHERE Offsets<kOperands> at(int64_t index, int axes) const {
    Offsets<kOperands> offsets{};
    for (int axis = axes - 1; axis >= 0; --axis) {
      const int64_t outer = axis == 0 ? 0 : quotient(index, shape[axis]);
      const int64_t position = index - outer * shape[axis];
      for (int operand = 0; operand < kOperands; ++operand) offsets.of[operand] += position * strides[operand][axis];
      index = outer;
    }
    return offsets;
  }

  ORTMLX_ANYWHERE Offsets<kOperands> at(int64_t index) const { return at(index, rank); }
};

}  // namespace ortmlx::steps
