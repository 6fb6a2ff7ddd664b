#include "backend/steps/view.h"

namespace ortmlx::steps {

View View::dense(int buffer, Type type, Shape shape, const Axes& order) {
  Strides strides(shape.size());
  int64_t stride = 1;
  for (int i = static_cast<int>(shape.size()) - 1; i >= 0; --i) {
    const int axis = order.empty() ? i : order[i];
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {buffer, type, std::move(shape), std::move(strides), 0};
}

bool View::is_dense(const Axes& order) const {
  const Strides expected = dense(buffer, type, shape, order).strides;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != expected[axis]) return false;
  }
  return true;
}

bool View::has_aligned_rows(int alignment) const {
  for (int axis = 0; axis + 1 < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] % alignment != 0) return false;
  }
  return has_contiguous_rows() && offset % alignment == 0;
}

Axes View::memory_order() const {
  // Axes whose stride says nothing go outermost.
  const auto step = [&](int axis) {
    return shape[axis] == 1 || strides[axis] == 0 ? INT64_MAX : std::abs(strides[axis]);
  };
  Axes order = axis_range(0, rank());
  std::ranges::sort(order, [&](int a, int b) { return std::pair(step(a), b) > std::pair(step(b), a); });
  return order;
}

View View::broadcast(const Shape& target) const {
  View result{buffer, type, target, Strides(target.size(), 0), offset};
  const int added = result.rank() - rank();
  for (int axis = 0; axis < rank(); ++axis) result.strides[added + axis] = shape[axis] == 1 ? 0 : strides[axis];
  return result;
}

View View::permuted(const Axes& order) const {
  View result = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    result.shape[axis] = shape[order[axis]];
    result.strides[axis] = strides[order[axis]];
  }
  return result;
}

View View::narrowed(int axis, int start, int size) const {
  View result = *this;
  result.offset += start * strides[axis];
  result.shape[axis] = size;
  return result;
}

View View::split(int axis, int inner) const {
  View result = *this;
  result.shape[axis] /= inner;
  result.strides[axis] *= inner;
  result.shape.insert(result.shape.begin() + axis + 1, inner);
  result.strides.insert(result.strides.begin() + axis + 1, strides[axis]);
  return result;
}

View View::compact() const {
  View result = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    if (strides[axis] == 0) result.shape[axis] = 1;
  }
  return result;
}

std::optional<View> View::reshaped(const Shape& target) const {
  View result{buffer, type, target, Strides(target.size(), 1), offset};
  // From the innermost axis out, each new axis takes elements from a run of evenly spaced old ones.
  int source = rank() - 1;
  int64_t available = 1;
  int64_t stride = 1;
  for (int axis = result.rank() - 1; axis >= 0; --axis) {
    while (available % target[axis] != 0) {
      if (shape[source] > 1) {
        if (available == 1) stride = strides[source];
        if (strides[source] != stride * available) return std::nullopt;
        available *= shape[source];
      }
      --source;
    }
    result.strides[axis] = stride;
    stride *= target[axis];
    available /= target[axis];
  }
  return result;
}

Axes channels_last(int rank) {
  Axes order = axis_range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

}  // namespace ortmlx::steps
