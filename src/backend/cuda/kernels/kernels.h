// Our CUDA kernels, each bound to a job.
#pragma once

#include "backend/cuda/queue.h"
#include "backend/steps/cache_job.h"

namespace ortmlx::cuda {

// The widest access that a thread can make. Rows of factors start at multiples of it.
constexpr int kVectorBytes = 16;

constexpr int vector_length(Type type) { return kVectorBytes / static_cast<int>(size_of(type)); }

// In bytes, up to the most that matters to any kernel.
inline uint32_t alignment_of(const steps::Operands& operands) {
  uintptr_t bits = 256;
  for (const void* operand : operands.at) bits |= reinterpret_cast<uintptr_t>(operand);
  return static_cast<uint32_t>(bits & -bits);
}

// A product of `left` [rows, depth] and `right` [columns, depth]. Operands: the result, left, right, the bias,
// and the residual, which is laid out like the result. Strides lead from one row to the next.
struct MatrixJob {
  steps::Loop<4> batch;
  int64_t result_stride, left_stride, right_stride;
  double alpha;
  int rows, columns, depth;
  Type type;
  Activation activation;
  bool has_bias, has_residual, right_is_constant;
  // For a convolution, a row of `left` is the patch under a window, and left_stride leads from pixel to pixel.
  bool windowed;
  steps::WindowShape window;
};

// One way to cut a product into blocks.
struct Tiling {
  int rows, columns;
  int splits;  // Blocks that share the depth of one tile.
  int64_t blocks;
  double cycles;  // An estimate.
};

// The tilings that suit a job, the likeliest to be fastest first.
std::vector<Tiling> tilings(const Gpu& gpu, const MatrixJob& job);
void multiply(const Gpu& gpu, const MatrixJob& job, const Tiling& tiling, const steps::Operands& operands,
              Queue& queue);

// Lays the taps along a window's last axis side by side as channels, padded with zeros to whole vectors.
// Operands: the result [batch, depth, height, output width, groups, padded], the data.
struct UnfoldJob {
  steps::WindowShape window;  // With the channels of one group.
  int64_t strides[5];         // Of the data: batch, channel, depth, height, width.
  int groups, padded;
  Type type;
};

// A product with the dense parts of a fused::Dequantize, or with half-precision weights as codes of 16 bits. Rows
// of the factors are aligned for vectors.
struct FewRowsJob {
  enum Operand : uint8_t { kResult, kLeft, kCodes, kBias, kResidual, kScales, kZeros };

  int64_t left_stride, right_stride;
  int rows, columns, depth, bits, block_shift, blocks;
  float alpha;
  Type type;
  Activation activation;
  bool right_is_constant;

  ORTMLX_ANYWHERE int64_t row_bytes() const { return (int64_t{blocks} << block_shift) / 8 * bits; }
};

constexpr int kWidestHead = 128;

steps::Kernel make_kernel(const steps::ElementwiseJob& job);
steps::Kernel make_kernel(const steps::GatherJob& job);
steps::Kernel make_kernel(const steps::ScatterJob& job, bool in_order);
steps::Kernel make_kernel(const steps::ScanJob& job);
steps::Kernel make_kernel(const steps::ReduceJob& job);
steps::Kernel make_kernel(const steps::RowJob& job);
steps::Kernel make_kernel(const steps::WindowJob& job);
steps::Kernel make_kernel(const UnfoldJob& job);
// For uint8 by int8, with an int32 result and no epilogue.
steps::Kernel make_byte_kernel(const MatrixJob& job);
steps::Kernel make_kernel(const Gpu& gpu, const steps::AttentionJob& job);

// The same with the operands of a CacheJob, from which it reads the number and the addresses of the keys.
steps::Kernel make_cached_kernel(const steps::AttentionJob& job);

// How many blocks may share the keys of one query. If more than one, the job needs scratch.
int cache_splits(const Gpu& gpu, const steps::CacheJob& job);
steps::Kernel make_kernel(const Gpu& gpu, const steps::CacheJob& job, bool has_sinks);

// Empty if there are so many rows that a MatrixJob is quicker, even after unpacking the weights.
steps::Kernel make_kernel(const FewRowsJob& job);

// The result is the weights, as [columns, whole blocks].
steps::Kernel make_unpacking_kernel(const FewRowsJob& job);

void activate_in_place(Queue& queue, void* data, int64_t count, Type type, Activation kind);

// Within the device, or to or from pinned memory, where a kernel starts sooner than a copy engine.
void copy_bytes(Queue& queue, void* to, const void* from, size_t size);

// False if the library holds no code for the current device.
bool has_kernels();

}  // namespace ortmlx::cuda
