// The CPU's kernels. Each is compiled for several instruction sets, and make_kernel picks the best.
#pragma once

#include <vector>

#include "backend/steps/cache_job.h"
#include "backend/steps/kernel.h"

namespace ortmlx::cpu {

// Operands: the result, the left factor, the packed right factor, the bias, the residual. All but the
// right factor are float32.
//
// A row of the left factor is a few runs of contiguous elements, so that convolutions read their input in
// place. The right factor is cut into panels of columns, each stored as [depth, width]; the last panel's
// width is rounded up to whole vectors.
struct MatrixJob {
  steps::Loop<4> batch;  // The residual moves with the result.
  steps::Loop<1> rows;   // Of the left factor.
  std::vector<int64_t> runs;
  int run_length;
  int columns;
  int64_t result_stride;
  Type factor_type;
  bool of_bytes;            // Each float of the factors stands for four bytes, and the result is int32.
  bool has_small_bytes;     // Those of the right factor are within 64 of zero.
  int64_t unpacked_stride;  // If not 0, the right factor is float32 rows this far apart, and is packed on the fly.
  float alpha;
  Activation activation;
};

struct PanelShape {
  int lanes, width;
};
PanelShape panel_shape();

// Operands: the dense result, and two factors with contiguous rows, all of one domain other than f32.
struct ExactProductJob {
  steps::Loop<3> batch;
  int rows, depth, columns;
  int64_t left_stride, right_stride;
  Type type;
  double alpha;
};

// A product with a fused::Dequantize. Its codes, as words, and its scales and zeros are cut into whole panels of
// kPanelVectors vectors. All else is float32.
struct QuantizedJob {
  enum Operand : uint8_t { kResult, kLeft, kCodes, kBias, kResidual, kScales, kZeros, kPrepared };
  static constexpr int kPanelVectors = 2;

  steps::Loop<1> rows;
  int columns, depth, bits, block, blocks;
  bool of_bytes;
  float alpha;
  Activation activation;

  // In floats: a row of the left factor, padded to whole blocks and perhaps rounded to bytes.
  int64_t prepared_length() const { return int64_t{blocks} * (of_bytes ? block / 4 + 2 : block); }
};

// How many neighbouring results a reduction computes abreast.
constexpr int kReducedColumns = 512;

steps::Kernel make_kernel(const steps::ElementwiseJob& job);
steps::Kernel make_kernel(const steps::GatherJob& job);
steps::Kernel make_kernel(const steps::BlendJob& job);
steps::Kernel make_kernel(const steps::ScatterJob& job);
steps::Kernel make_kernel(const steps::ScanJob& job);
steps::Kernel make_kernel(const steps::ReduceJob& job);
steps::Kernel make_kernel(const steps::RowJob& job);
steps::Kernel make_kernel(const steps::WindowJob& job);
steps::Kernel make_planar_kernel(const steps::WindowJob& job);
steps::Kernel make_kernel(const steps::AttentionJob& job);
steps::Kernel make_kernel(const steps::CacheJob& job);
steps::Kernel make_kernel(const MatrixJob& job);
steps::Kernel make_kernel(const QuantizedJob& job);
steps::Kernel make_kernel(const ExactProductJob& job);

// fused::Range, and fused::Quantize with one scale and a type of 8 bits, on dense float32.
steps::Kernel make_range_kernel(int64_t count);
steps::Kernel make_rounding_kernel(int64_t count, Type type);

}  // namespace ortmlx::cpu
