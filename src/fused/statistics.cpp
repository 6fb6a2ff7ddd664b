#include "fused/statistics.h"

namespace ortmlx::fused {

array Mean::define(const Arrays& inputs) const {
  const array x = widened(inputs[0]);
  double count = 1;
  for (const int axis : axes) count *= x.shape(axis);
  return mx::astype(mx::sum(x, axes, /*keepdims=*/true) / scalar_like(count, x), inputs[0].dtype());
}

array mean(const array& x, Axes axes) {
  std::ranges::sort(axes);
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  if (x.size() == 0) return filled(shape, std::numeric_limits<double>::quiet_NaN(), x.dtype());
  return make(Mean{std::move(axes)}, shape, {x});
}

array Norm::define(const Arrays& inputs) const {
  const Axes last{rank_of(inputs[0]) - 1};
  array y = widened(inputs[0]);
  if (centered) y = y - fused::mean(y, last);
  y = y / mx::sqrt(fused::mean(mx::square(y), last) + scalar_like(epsilon, y));
  if (has_scale) y = y * widened(inputs[1]);
  if (has_bias) y = y + widened(inputs.back());
  return mx::astype(y, inputs[0].dtype());
}

array norm(const array& x, int axis, const std::optional<array>& scale, const std::optional<array>& bias,
           double epsilon, bool centered) {
  const Shape row(x.shape().begin() + axis, x.shape().end());
  const auto is_per_column = [&](const std::optional<array>& term) {
    if (term && mx::broadcast_shapes(term->shape(), x.shape()) != x.shape()) {
      reject("shape ", bracketed(term->shape()), " does not broadcast to ", bracketed(x.shape()));
    }
    return !term || (term->shape() == row && term->dtype() == x.dtype());
  };
  const bool scale_fits = is_per_column(scale);
  const bool bias_fits = is_per_column(bias);
  if (x.size() == 0) return x;
  if (!scale_fits || !bias_fits) {
    array y = norm(widened(x), axis, std::nullopt, std::nullopt, epsilon, centered);
    if (scale) y = y * mx::astype(*scale, y.dtype());
    if (bias) y = y + mx::astype(*bias, y.dtype());
    return mx::astype(y, x.dtype());
  }
  Arrays inputs{mx::flatten(x, axis)};
  if (scale) inputs.push_back(mx::flatten(*scale));
  if (bias) inputs.push_back(mx::flatten(*bias));
  const Shape flat = inputs[0].shape();
  return mx::reshape(make(Norm{epsilon, centered, scale.has_value(), bias.has_value()}, flat, inputs), x.shape());
}

array softmax(const array& x, int axis) {
  if (x.size() == 0) return x;
  if (axis == rank_of(x) - 1) return mx::softmax(x, axis, /*precise=*/true);
  const array wide = widened(x);
  const array powers = mx::exp(wide - mx::max(wide, axis, /*keepdims=*/true));
  return mx::astype(powers / mx::sum(powers, axis, /*keepdims=*/true), x.dtype());
}

array log_softmax(const array& x, int axis) { return x.size() == 0 ? x : make(LogSoftmax{axis}, x.shape(), {x}); }

array LogSoftmax::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  const array wide = widened(x);
  const array shifted = wide - mx::max(wide, axis, /*keepdims=*/true);
  // The greatest term is 1, and would swamp a small sum of the others.
  const array is_top = shifted == scalar_like(0, wide);
  const auto total = [&](const array& terms) { return mx::sum(terms, axis, /*keepdims=*/true); };
  const array ties = total(mx::astype(is_top, wide.dtype())) - scalar_like(1, wide);
  const array others = total(mx::where(is_top, scalar_like(0, wide), mx::exp(shifted)));
  return mx::astype(shifted - mx::log1p(others + ties), x.dtype());
}

}  // namespace ortmlx::fused
