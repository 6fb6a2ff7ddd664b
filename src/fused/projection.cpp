#include "fused/projection.h"

#include "fused/statistics.h"

namespace ortmlx::fused {

array Projection::define(const Arrays& inputs) const {
  array rows = inputs[0];
  if (epsilon)
    rows = make(Norm{.epsilon = *epsilon, .centered = false, .has_scale = true}, rows.shape(), {rows, scale(inputs)});
  Shape shape = rows.shape();
  shape.back() = inputs[1].shape(1);
  Arrays operands{rows, inputs[1]};
  for (const auto& term : {epilogue.bias(inputs), epilogue.residual(inputs)}) {
    if (term) operands.push_back(*term);
  }
  const array result = make(Product{epilogue}, shape, std::move(operands));
  return is_gated ? result * make(Product{}, shape, {rows, second_factor(inputs)}) : result;
}

}  // namespace ortmlx::fused
