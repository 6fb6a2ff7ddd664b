// Brings the factors of a tile into its stages, gathering patches for a convolution.
#pragma once

#include "backend/cuda/kernels/tile_shape.cuh"

namespace ortmlx::cuda {

// One thread starts the copy of a factor that has a map. Otherwise each thread copies the same vector of several
// rows. What lies outside a factor becomes zero, unread.
template <class Shape>
class TileCopier {
 public:
  ORTMLX_DEVICE TileCopier(const TilePlan& plan, const Operands& operands, const TilePlace<Shape>& place)
      : plan_(plan), job_(plan.job), place_(place) {
    right_ = operands.get<T>(2) + place.at.of[2] + (place.first_column + own_row()) * job_.right_stride;
    rows_left_ = job_.rows - place.first_row - own_row();
    columns_left_ = job_.columns - place.first_column - own_row();
#pragma unroll
    for (int i = 0; i < kLeftCopies; ++i) {
      int row = place.first_row + own_row() + i * kRowStep;
      int64_t pixel = row;
      if (job_.windowed) {
#pragma unroll
        for (int axis = 2; axis >= 0; --axis) {
          origins_[i][axis] = plan.position[axis].peel(row) * job_.window.strides[axis] - job_.window.pads_before[axis];
        }
        pixel = pixel_index(row, origins_[i]);
      }
      left_[i] = operands.get<T>(1) + place.at.of[1] + pixel * job_.left_stride;
    }
  }

  // Starts the right factor's first steps, and waits for the kernel before. Weights need not wait for it.
  ORTMLX_DEVICE void begin(int steps) const {
    if (is_leader() && plan_.left.is_valid) prefetch_map(&plan_.left.map);
    if (!job_.right_is_constant) await_inputs();
    for (int step = 0; step < steps; ++step) copy_right(step, step);
    if (!job_.right_is_constant) return;
    if (place_.first_row == 0) prefetch_weights(steps);
    await_inputs();
  }

  ORTMLX_DEVICE void copy_right(int step, int stage) const {
    if (plan_.right.is_valid) {
      if (is_leader()) copy_right_box(step, stage);
      return;
    }
    const Share share = share_of(step);
    const uint32_t to = Shape::address(stage, Shape::kRows + own_row(), own_vector());
#pragma unroll
    for (int row = 0; row < Shape::kColumns; row += kRowStep) {
      copy_async(to + row * kStageDepthBytes, right_ + row * job_.right_stride + share.start,
                 row < columns_left_ ? share.bytes : 0);
    }
  }

  // After the right factor's copy, this completes a stage.
  ORTMLX_DEVICE void copy_left(int step, int stage) const {
    if (!plan_.left.is_valid) {
      copy_left_by_threads(step, stage);
      Shape::filled(stage).arrive_after_copies();
    } else if (is_leader()) {
      copy_left_box(step, stage);
    }
  }

  // For one thread to call, if the factor has a map. With two maps, the right one announces both boxes.
  ORTMLX_DEVICE void copy_right_box(int step, int stage) const {
    if (plan_.left.is_valid) Shape::filled(stage).arrive_expecting(Shape::kStageBytes);
    else Shape::filled(stage).expect(Shape::kColumns * kStageDepthBytes);
    copy_from(plan_.right, step, stage, Shape::kRows, place_.first_column);
  }

  ORTMLX_DEVICE void copy_left_box(int step, int stage) const {
    copy_from(plan_.left, step, stage, 0, place_.first_row);
  }

 private:
  static ORTMLX_DEVICE bool is_leader() { return threadIdx.x % Shape::kCopiers == 0; }

  ORTMLX_DEVICE void copy_from(const FactorMap& factor, int step, int stage, int to_row, int first_row) const {
    copy_box(Shape::address(stage, to_row, 0), &factor.map, (place_.first_step + step) * Shape::kStageDepth, first_row,
             factor.is_batched ? place_.batch : 0, Shape::filled(stage));
  }

  ORTMLX_DEVICE void copy_left_by_threads(int step, int stage) const {
    const Share share = share_of(step);
    const auto copy = [&](int i, int64_t offset, bool is_inside, int bytes) {
      copy_async(Shape::address(stage, own_row(), own_vector()) + i * kRowStep * kStageDepthBytes, left_[i] + offset,
                 is_inside && i * kRowStep < rows_left_ ? bytes : 0);
    };
    if (!job_.windowed) {
#pragma unroll
      for (int i = 0; i < kLeftCopies; ++i) copy(i, share.start, true, share.bytes);
      return;
    }
    int rest = share.start;
    const int channel = plan_.channel.peel(rest);
    int tap[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      tap[axis] = (axis == 0 ? rest : plan_.tap[axis].peel(rest)) * job_.window.dilations[axis];
    }
    const int64_t offset = pixel_index(0, tap) * job_.left_stride + channel;
#pragma unroll
    for (int i = 0; i < kLeftCopies; ++i) {
      bool is_inside = share.bytes > 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        is_inside &= static_cast<unsigned>(origins_[i][axis] + tap[axis]) < job_.window.input[axis];
      }
      copy(i, offset, is_inside, kVectorBytes);  // A constant size takes far fewer instructions.
    }
  }

  using T = typename Shape::T;
  static constexpr int kRowStep = Shape::kCopiers / kVectorsPerRow;
  static constexpr int kLeftCopies = Shape::kRows / kRowStep;

  static ORTMLX_DEVICE int own_row() { return threadIdx.x % Shape::kCopiers / kVectorsPerRow; }
  static ORTMLX_DEVICE int own_vector() { return threadIdx.x % kVectorsPerRow; }

  ORTMLX_DEVICE int64_t pixel_index(int image, const int (&at)[3]) const {
    const int* size = job_.window.input;
    return ((int64_t{image} * size[0] + at[0]) * size[1] + at[1]) * size[2] + at[2];
  }

  // Which elements of the depth this thread copies in a step.
  struct Share {
    int start, bytes;
  };

  ORTMLX_DEVICE Share share_of(int step) const {
    const int start = (place_.first_step + step) * Shape::kStageDepth + own_vector() * kVector<T>;
    if (start >= job_.depth) return {0, 0};
    return {start, min(job_.depth - start, kVector<T>) * static_cast<int>(sizeof(T))};
  }

  // What the stages have no room for goes as far as the L2 cache.
  ORTMLX_DEVICE void prefetch_weights(int first) const {
    constexpr int kFarthest = 64;
    for (int step = first + own_vector(); step < min(place_.steps, kFarthest); step += kVectorsPerRow) {
      for (int row = 0; row < min(Shape::kColumns, columns_left_); row += kRowStep) {
        prefetch(right_ + row * job_.right_stride + (place_.first_step + step) * Shape::kStageDepth);
      }
    }
  }

  const TilePlan& plan_;
  const MatrixJob& job_;
  const TilePlace<Shape>& place_;
  int rows_left_, columns_left_;
  const T* right_;
  const T* left_[kLeftCopies];
  int origins_[kLeftCopies][3];
};

}  // namespace ortmlx::cuda
