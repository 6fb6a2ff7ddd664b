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

array Check::valid(const array& x) const {
  if (kind == Kind::nonzero) return x != scalar_like(0, x);
  return x >= scalar_like(-size, x) && x < scalar_like(size, x);
}

std::string Check::message(int64_t value) const {
  if (kind == Kind::nonzero) return subject;
  return text(subject, ": index ", value, " is out of range for an axis of size ", size);
}

array Check::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  return mx::where(valid(x), x, scalar_like(kind == Kind::nonzero ? 1 : 0, x));
}

array checked_indices(const array& indices, int size, const std::string& node) {
  if (size == 0 && indices.size() > 0) reject("every index is out of range for an axis of size 0");
  return make(Check{Check::Kind::index, size, node}, indices.shape(), {mx::astype(indices, mx::int64)});
}

array checked_nonzero(const array& x, const std::string& message) {
  return make(Check{Check::Kind::nonzero, 0, message}, x.shape(), {x});
}

array checked_divisor(const array& divisor, const std::string& node) {
  return checked_nonzero(divisor, node + ": integer division by zero");
}

}  // namespace ortmlx::fused
