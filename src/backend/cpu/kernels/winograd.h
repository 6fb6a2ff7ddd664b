// 3x3 convolutions with fewer multiplications.
#pragma once

#include "backend/steps/kernel.h"

namespace ortmlx::cpu {

// With one group, and strides and dilations of 1. The first operands are those of a MatrixJob, and the input is padded
// as far as whole squares of 2x2 results reach.
struct WinogradJob {
  enum Operand : uint8_t { kResult, kInput, kWeights, kBias, kResidual, kWorkspace };
  static constexpr int kTaps = 9;
  static constexpr int kPoints = 16;  // Of a transformed square.
  static constexpr int kMostSquares = 72;

  int batch, height, width;  // Of the result.
  int channels, columns;
  int64_t image_stride, row_stride;  // Of the input.
  Type weight_type;
  float alpha;
  Activation activation;

  int64_t squares() const { return int64_t{batch} * ceil_div(height, 2) * ceil_div(width, 2); }

  // A block of squares shares one transform of the weights.
  int block_squares() const {
    return static_cast<int>(round_up<int64_t>(ceil_div(squares(), ceil_div<int64_t>(squares(), kMostSquares)), 6));
  }
  int64_t blocks() const { return ceil_div<int64_t>(squares(), block_squares()); }

  // A block's transformed input is [points, squares, channels]. Odd numbers of cache lines keep its rows apart.
  int64_t point_stride() const { return round_up<int64_t>(channels, 16) | 16; }
  int64_t point_plane() const { return (block_squares() * point_stride()) | 16; }
};

// With a workspace that holds all blocks, threads share each block's columns. Without, they take whole blocks.
steps::Kernel make_kernel(const WinogradJob& job, steps::Kernel direct);

}  // namespace ortmlx::cpu
