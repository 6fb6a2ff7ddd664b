#include "fused/blend.h"

namespace ortmlx::fused {

array Blend::define(const Arrays& inputs) const {
  const array& indices = inputs[1];
  const array weights = mx::expand_dims(inputs[2], -1);
  const array first = scalar_like(0, indices);
  const array values = mx::astype(mx::take(inputs[0], mx::maximum(indices, first), 0), weights.dtype());
  const array terms = mx::where(mx::expand_dims(indices >= first, -1), values * weights, scalar_like(0, values));
  return mx::astype(mx::sum(terms, 0), weights.dtype());
}

}  // namespace ortmlx::fused
