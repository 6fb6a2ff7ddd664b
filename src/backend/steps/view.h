// A tensor as an offset and strides into a buffer. Slices, transposes and broadcasts only change these.
#pragma once

#include "backend/steps/loop.h"
#include "core/mlx.h"

namespace ortmlx::steps {

struct View {
  int buffer = -1;         // -1 for an absent operand.
  Type type = Type::none;  // As stored, which may be wider than the tensor's own type.
  Shape shape;
  Strides strides;
  int64_t offset = 0;

  // Without gaps, its axes in memory following `order`, outermost first; row-major if that is empty.
  static View dense(int buffer, Type type, Shape shape, const Axes& order = {});

  explicit operator bool() const { return buffer >= 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t count() const { return element_count(shape); }

  bool is_dense(const Axes& order = {}) const;
  bool has_contiguous_rows() const { return shape.back() == 1 || strides.back() == 1; }
  // Contiguous, and each starting at a multiple of `alignment` elements.
  bool has_aligned_rows(int alignment) const;

  // The axes from the largest stride to the smallest.
  Axes memory_order() const;

  View broadcast(const Shape& target) const;
  View permuted(const Axes& order) const;
  View narrowed(int axis, int start, int size) const;
  // One axis as two, the inner of `inner` elements.
  View split(int axis, int inner) const;
  // Each broadcast axis cut down to one element.
  View compact() const;
  // Nothing if no strides can express it.
  std::optional<View> reshaped(const Shape& target) const;
};

// The order of axes for channels-last memory.
Axes channels_last(int rank);

// Loops over `axes` of `shape`, outermost first, merging those that are contiguous in every operand.
// Operands beyond the given strides, and those with empty strides, stay at offset 0.
template <int kOperands>
Loop<kOperands> make_loop(const Shape& shape, const Axes& axes, const std::vector<Strides>& strides) {
  Loop<kOperands> loop{};
  loop.count = 1;
  for (const int axis : axes) {
    if (shape[axis] == 1) continue;
    const auto stride = [&](size_t operand) { return strides[operand].empty() ? 0 : strides[operand][axis]; };
    bool merges = loop.rank > 0;
    for (size_t operand = 0; merges && operand < strides.size(); ++operand) {
      merges = loop.inner_stride(static_cast<int>(operand)) == stride(operand) * shape[axis];
    }
    if (!merges) {
      if (loop.rank == kMaxRank) reject("shape ", bracketed(shape), " needs more than ", kMaxRank, " nested loops");
      loop.shape[loop.rank++] = 1;
    }
    loop.shape[loop.rank - 1] *= shape[axis];
    loop.count *= shape[axis];
    for (size_t operand = 0; operand < strides.size(); ++operand)
      loop.strides[operand][loop.rank - 1] = stride(operand);
  }
  if (loop.rank == 0) loop.shape[loop.rank++] = 1;
  return loop;
}

}  // namespace ortmlx::steps
