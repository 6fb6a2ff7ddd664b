#include "fused/ranking.h"

namespace ortmlx::fused {

// MLX's sort is stable and ascending, so the greatest come from the end of the reversed row.
array TopPositions::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  const array order = mx::astype(mx::argsort(largest ? mx::flip(x, -1) : x, -1), mx::int64);
  Shape stop = x.shape();
  stop.back() = count;
  const array best = mx::slice(largest ? mx::flip(order, -1) : order, Shape(x.ndim(), 0), stop);
  return largest ? scalar(x.shape(-1) - 1, mx::int64) - best : best;
}

array top_positions(const array& x, int count, bool largest) {
  Shape shape = x.shape();
  shape.back() = count;
  return make(TopPositions{count, largest}, shape, {x}, mx::int64);
}

}  // namespace ortmlx::fused
