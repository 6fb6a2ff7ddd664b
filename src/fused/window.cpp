#include "fused/window.h"

namespace ortmlx::fused {
namespace {

Axes as_ints(const Shape& shape) { return {shape.begin(), shape.end()}; }

// How many elements each window averages.
array window_sizes(const Window& window, const Shape& shape, bool count_padding) {
  array sizes = scalar(1, mx::int64);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t first = count_padding ? -window.pads_before[axis] : 0;
    const int64_t end = int64_t{shape[axis + 2]} + (count_padding ? window.pads_after[axis] : 0);
    std::vector<int64_t> counts(window.output[axis]);
    for (int64_t i = 0; i < window.output[axis]; ++i) {
      for (int64_t k = 0; k < window.kernel[axis]; ++k) {
        const int64_t at = i * window.strides[axis] + k * window.dilations[axis] - window.pads_before[axis];
        counts[i] += at >= first && at < end ? 1 : 0;
      }
    }
    sizes = mx::expand_dims(sizes, -1) * constant(counts);
  }
  return sizes;
}

}  // namespace

int Window::overhang(int axis, int size) const {
  const int64_t end = int64_t{output[axis] - 1} * strides[axis] + span(axis) - pads_before[axis];
  return static_cast<int>(std::max<int64_t>(end - size, 0));
}

Shape Window::result_shape(int batch, int channels) const {
  Shape shape{batch, channels};
  shape.insert(shape.end(), output.begin(), output.end());
  return shape;
}

array Window::patches(const array& x, const array& fill) const {
  Shape after;
  for (int axis = 0; axis < rank(); ++axis) after.push_back(overhang(axis, x.shape(axis + 2)));
  const array padded = mx::pad(x, axis_range(2, rank() + 2), pads_before, after, fill, "constant");
  Shape shape = result_shape(x.shape(0), x.shape(1));
  Strides steps = padded.strides();
  for (int axis = 0; axis < rank(); ++axis) {
    shape.push_back(kernel[axis]);
    steps.push_back(steps[axis + 2] * dilations[axis]);
    steps[axis + 2] *= strides[axis];
  }
  return mx::as_strided(padded, shape, steps, 0);
}

array Window::convolve(const array& x, const array& weights, const array& fill, int groups,
                       const Multiply& multiply) const {
  const int channels = weights.shape(0);
  const int depth = to_size(static_cast<int64_t>(weights.size()) / channels);
  // [groups, positions, taps..., channels of a group], so that channels-last data is read in order.
  const array taps = mx::moveaxis(mx::moveaxis(split_axis(patches(x, fill), 1, {groups, -1}), 2, -1), 1, 0);
  const array factor = mx::swapaxes(mx::reshape(mx::moveaxis(weights, 1, -1), {groups, -1, depth}), 1, 2);
  Shape shape = output;
  shape.insert(shape.begin(), x.shape(0));
  shape.push_back(channels);
  return mx::moveaxis(mx::reshape(mx::swapaxes(multiply(mx::reshape(taps, {groups, -1, depth}), factor), 0, 1), shape),
                      -1, 1);
}

array Conv::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  const array& weights = inputs[1];
  const bool mlx_has_it = is_single_or_half(type_of(x)) && window.rank() <= (groups == 1 ? 3 : 2);
  if (!mlx_has_it) {
    const auto multiply = [](const array& a, const array& b) { return product(a, b); };
    return epilogue.apply(window.convolve(x, weights, scalar_like(0, x), groups, multiply), inputs, 1);
  }
  const array sums = mx::conv_general(mx::moveaxis(x, 1, -1), mx::moveaxis(weights, 1, -1), as_ints(window.strides),
                                      as_ints(window.pads_before), as_ints(window.pads_after),
                                      as_ints(window.dilations), Axes(window.rank(), 1), groups, /*flip=*/false);
  return epilogue.apply(mx::moveaxis(sums, -1, 1), inputs, 1);
}

array conv(const array& x, const array& weights, const std::optional<array>& bias, Window window, int groups) {
  const Shape shape = window.result_shape(x.shape(0), weights.shape(0));
  Arrays inputs{x, weights};
  if (bias) inputs.push_back(*bias);
  const Epilogue epilogue{.has_bias = bias.has_value()};
  if (x.size() == 0 || element_count(shape) == 0) return epilogue.apply(filled(shape, 0, x.dtype()), inputs, 1);
  return make(Conv{std::move(window), groups, epilogue}, shape, std::move(inputs));
}

array Pool::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  const Axes taps = axis_range(window.rank() + 2, 2 * window.rank() + 2);
  if (kind == Kind::max) return mx::max(window.patches(x, lowest(x.dtype())), taps);
  const array wide = widened(x);
  const array sizes = window_sizes(window, x.shape(), kind == Kind::mean_with_padding);
  const array sums = mx::sum(window.patches(wide, scalar_like(0, wide)), taps);
  return mx::astype(sums / mx::astype(sizes, wide.dtype()), x.dtype());
}

array pool(const array& x, Window window, Pool::Kind kind) {
  const Shape shape = window.result_shape(x.shape(0), x.shape(1));
  if (x.size() == 0 || element_count(shape) == 0) return filled(shape, 0, x.dtype());
  return make(Pool{std::move(window), kind}, shape, {x});
}

}  // namespace ortmlx::fused
