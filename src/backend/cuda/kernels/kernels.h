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

// A product with the dense parts of a fused::Dequantize, or with plain weights in place of its codes. Rows
// of the factors are aligned for vectors.
struct FewRowsJob {
  enum Operand : uint8_t {
    kResult,
    kLeft,
    kBias,
    kResidual,
    kNormScale,
    kRight,
    kSecondRight = kRight + 3,
    kOperands = kSecondRight + 3
  };
  // A right factor is three operands: its codes, and these after them.
  static constexpr int kScales = 1, kZeros = 2;

  int64_t left_stride, right_strides[2];
  int rows, columns, depth, bits, block_shift, blocks;
  float alpha, epsilon;
  Type type;
  Activation activation;
  bool is_normed, is_gated;  // As in a fused::Projection.
  bool right_is_constant;    // And the norm's scale.

  bool is_quantized() const { return bits > 0; }

  // Where weight `k` of a column has its code, in bytes, and its scale. For the first, `k` is a multiple of 8.
  ORTMLX_ANYWHERE int64_t code_at(int64_t column, int k) const {
    return (((column * blocks << block_shift) + k) >> 3) * bits;
  }
  ORTMLX_ANYWHERE int64_t block_at(int64_t column, int k) const { return column * blocks + (k >> block_shift); }
};

constexpr int kWidestHead = 128;

steps::Kernel make_kernel(const steps::ElementwiseJob& job);
steps::Kernel make_kernel(const steps::GatherJob& job);
steps::Kernel make_kernel(const steps::BlendJob& job);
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

// The scratch for one block's share of one query.
constexpr int floats_in_part(int head_size) { return head_size + 4; }

// How many blocks may share the keys of one query. If more than one, the job needs scratch.
int cache_splits(const Gpu& gpu, const steps::CacheJob& job);
steps::Kernel make_kernel(const Gpu& gpu, const steps::CacheJob& job);

// The same for one new token in half precision. Any other job has no such splits.
// If `starts_early`, the kernel before writes neither the last rows nor the angles.
int next_token_splits(const Gpu& gpu, const steps::CacheJob& job);
steps::Kernel make_next_token_kernel(const steps::CacheJob& job, int splits, bool starts_early);

// Only the tile kernel knows norms and gates.
bool has_tiles(const FewRowsJob& job);
steps::Kernel make_tile_kernel(const Gpu& gpu, const FewRowsJob& job);
bool suits_warps(const FewRowsJob& job);
steps::Kernel make_warp_kernel(const FewRowsJob& job);

// The result is the weights, as [columns, whole blocks].
steps::Kernel make_unpacking_kernel(const FewRowsJob& job);

void activate_in_place(Queue& queue, void* data, int64_t count, Type type, Activation kind);

// Within the device, or to or from pinned memory, where a kernel starts sooner than a copy engine.
void copy_bytes(Queue& queue, void* to, const void* from, size_t size);

// One block's work. The list is in pinned memory, so one recording serves for any addresses.
struct Transfer {
  static constexpr size_t kMostBytes = 8192;

  void* to;
  const void* from;
  size_t size;
};
void copy_listed(Queue& queue, const Transfer* list, size_t count);

// False if the library holds no code for the current device.
bool has_kernels();

}  // namespace ortmlx::cuda
