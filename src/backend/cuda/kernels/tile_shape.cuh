// How a block of the matrix kernel is shaped, and what it is told.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {

// A stage holds this much of the depth of each row of both factors.
constexpr int kStageDepthBytes = 128;
constexpr int kVectorsPerRow = kStageDepthBytes / kVectorBytes;

// How the tensor memory accelerator reads a factor, if it can: [batch, rows, depth].
struct FactorMap {
  CUtensorMap map;
  bool is_valid, is_batched;
};

struct TilePlan {
  FactorMap left, right;  // The left one is valid only if both are.
  MatrixJob job;
  Divisor split, column_tile, row_tile, channel, tap[3], position[3];
  int splits, steps_per_split;
  bool allow_tf32;
};

template <class Element, int kTileRows, int kTileColumns>
struct TileShape {
  using T = Element;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStageDepth = kStageDepthBytes / sizeof(T);

  // Each multiplying warp owns 16 rows. Short tiles serve small products, where latency rules, so other warps
  // copy for them. Tall tiles have no registers to spare for that.
  static constexpr bool kHasCopiers = kRows == 64;
  static constexpr int kMultipliers = 2 * kRows;
  static constexpr int kCopiers = kHasCopiers ? 128 : kMultipliers;
  static constexpr int kThreads = kMultipliers + (kHasCopiers ? kCopiers : 0);

  // All but the largest tile leave room for a second block, which may belong to the next kernel.
  static constexpr int kBlocksAtOnce = kRows * kColumns * sizeof(T) * sizeof(T) > 65536 ? 1 : 2;
  static constexpr int kStageBytes = (kRows + kColumns) * kStageDepthBytes;
  static constexpr int kStages = kRows + kColumns > 256 ? 4 : std::min((96 << 10) / kStageBytes, 7);

  // The sums replace the stages at the end, with padding that spreads their rows over the banks.
  static constexpr int kSumStride = kColumns + 8;
  static constexpr int kResidualAt = kHasCopiers ? kStages * kStageBytes : kRows * kSumStride * sizeof(float);
  static constexpr int kBarriersAt = std::max<int>(kStages * kStageBytes, kResidualAt + kRows * kColumns * sizeof(T));
  static constexpr int kSharedBytes = kBarriersAt + 16 * kStages;

  // A stage is filled and freed once in each of its rounds.
  static ORTMLX_DEVICE Barrier filled(int stage) {
    return {shared_address(shared_memory<T>()) + kBarriersAt + stage * 16};
  }
  static ORTMLX_DEVICE Barrier freed(int stage) { return {filled(stage).address + 8}; }

  // The left factor's rows come first in a stage, then the right one's.
  static ORTMLX_DEVICE uint32_t address(int stage, int row, int vector) {
    return shared_address(shared_memory<T>()) + stage * kStageBytes + row * kStageDepthBytes +
           (vector ^ (row & 7)) * kVectorBytes;
  }
};

// Which part of the product a block computes.
template <class Shape>
struct TilePlace {
  ORTMLX_DEVICE explicit TilePlace(const TilePlan& plan) {
    int index = static_cast<int>(blockIdx.x);
    split = plan.split.peel(index);
    first_column = plan.column_tile.peel(index) * Shape::kColumns;
    first_row = plan.row_tile.peel(index) * Shape::kRows;
    batch = index;
    at = plan.job.batch.at(index);
    first_step = split * plan.steps_per_split;
    steps = min(plan.steps_per_split, ceil_div(plan.job.depth, Shape::kStageDepth) - first_step);
    // A path around the loop would make the compiler wait for each product before it starts the next.
    __builtin_assume(steps > 0);
  }

  int batch, split, first_column, first_row, first_step, steps;
  Offsets<4> at;
};

}  // namespace ortmlx::cuda
