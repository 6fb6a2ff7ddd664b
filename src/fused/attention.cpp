#include "fused/attention.h"

#include "fused/product.h"

namespace ortmlx::fused {

array Attention::define(const Arrays& inputs) const {
  const array& values = inputs[2];
  array scores = product(widened(inputs[0]), widened(mx::swapaxes(inputs[1], -1, -2)), scale);
  if (inputs.size() > 3) scores = scores + widened(inputs[3]);
  array weights = mx::softmax(scores, -1, /*precise=*/true);
  if (zero_undefined_rows) weights = mx::where(mx::isnan(weights), scalar_like(0, weights), weights);
  return product(mx::astype(weights, values.dtype()), values);
}

}  // namespace ortmlx::fused
