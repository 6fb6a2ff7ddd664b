#include "fused/pointwise.h"

#include <cmath>
#include <numbers>

namespace ortmlx::fused {

array Activate::define(const Arrays& inputs) const {
  const array x = widened(inputs[0]);
  const auto c = [&](double value) { return scalar_like(value, x); };
  const auto result = [&] {
    switch (kind) {
      case Activation::relu: return mx::maximum(x, c(0));
      case Activation::relu6: return mx::clip(x, c(0), c(6));
      case Activation::gelu: return x * c(0.5) * (c(1) + mx::erf(x * c(1 / std::numbers::sqrt2)));
      case Activation::gelu_tanh:
        return x * mx::sigmoid(c(2 * std::sqrt(2 / std::numbers::pi)) * (x + c(0.044715) * x * x * x));
      case Activation::silu: return x * mx::sigmoid(x);
      case Activation::hard_swish: return x * mx::clip(x / c(6) + c(0.5), c(0), c(1));
      default: return x;
    }
  };
  return mx::astype(result(), inputs[0].dtype());
}

array activate(const array& x, Activation kind) {
  return kind == Activation::none ? x : make(Activate{kind}, x.shape(), {x});
}

}  // namespace ortmlx::fused
