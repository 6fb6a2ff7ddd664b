// Operators that read images at computed points.
#include "ops/sampling.h"

#include "fused/blend.h"
#include "fused/product.h"
#include "ops/registry.h"
#include "ops/window_attributes.h"

namespace ortmlx::ops {

array blend(const array& images, const array& chosen, const std::vector<Taps>& taps) {
  const auto count = static_cast<int>(taps.size());
  array index = mx::astype(chosen, mx::int32);
  Value weight;
  Value is_inside;
  for (int axis = 0; axis < count; ++axis) {
    const auto placed = [&](const array& x) { return mx::expand_dims(x, axis_range(1, axis + 1)); };
    index = index * scalar_like(images.shape(axis + 1), index) + placed(taps[axis].index);
    weight = axis == 0 ? taps[0].weight : *weight * placed(taps[axis].weight);
    is_inside = axis == 0 ? taps[0].is_inside : *is_inside && placed(taps[axis].is_inside);
  }
  Shape shape(index.shape().begin() + count, index.shape().end());
  const Shape flat{-1, to_size(element_count(shape))};
  const array rows = mx::reshape(images, {to_size(static_cast<int64_t>(images.size()) / images.shape(-1)), -1});
  const mx::Dtype dtype = widened(images).dtype();
  const Arrays inputs{rows, mx::reshape(mx::where(is_inside.value(), index, scalar_like(-1, index)), flat),
                      mx::reshape(mx::broadcast_to(mx::astype(weight.value(), dtype), index.shape()), flat)};
  shape.push_back(images.shape(-1));
  return mx::reshape(fused::make(fused::Blend{}, {flat[1], shape.back()}, inputs, dtype), shape);
}

Taps Sampler::taps_along(const array& given, int size) const {
  const auto c = [&](double value) { return scalar_like(value, given); };
  // Or an infinite point would have no fraction.
  const array points = padding == "border" ? mx::clip(given, c(-2), c(size + 1.0)) : given;
  const auto steps = [&](int count) { return mx::astype(positions(count, rank_of(points)), points.dtype()); };
  const array fraction = points - mx::floor(points);
  array pixel = mx::expand_dims(mx::round(points), 0);
  array weight = mx::broadcast_to(c(1), pixel.shape());
  if (mode.ends_with("linear")) {
    pixel = mx::floor(points) + steps(2);
    weight = mx::where(steps(2) == c(0), c(1) - fraction, fraction);
  } else if (mode != "nearest") {
    constexpr double kA = -0.75;
    const array offset = steps(4) - c(1);
    const array d = mx::abs(fraction - offset);
    pixel = mx::floor(points) + offset;
    weight =
        mx::where(d <= c(1), (c(kA + 2) * d - c(kA + 3)) * d * d + c(1), c(kA) * (((d - c(5)) * d + c(8)) * d - c(4)));
  }
  if (padding == "reflection") {
    const double period = std::max(2.0 * (size - (aligns_corners ? 1 : 0)), 1.0);
    const array phase = mx::remainder(pixel, c(period));
    pixel = mx::where(phase < c(size), phase, c(period - (aligns_corners ? 0 : 1)) - phase);
  }
  const array is_inside =
      padding == "zeros" ? pixel >= c(0) && pixel < c(size) : mx::broadcast_to(scalar(true, mx::bool_), pixel.shape());
  // The test sends NaN to pixel 0. The bounds hold also where float32 would round the size up.
  const array bounded = mx::minimum(pixel, c(std::min(size, INT32_MAX - 127)));
  const array index = mx::astype(mx::where(pixel > c(0), bounded, c(0)), mx::int32);
  return {mx::minimum(index, scalar_like(size - 1, index)), weight, is_inside};
}

array Sampler::operator()(const array& images, const Arrays& points) const {
  std::vector<Taps> taps;
  taps.reserve(points.size());
  for (const array& along : points) taps.push_back(taps_along(along, images.shape(static_cast<int>(taps.size()) + 1)));
  return blend(images, positions(images.shape(0), rank_of(points[0]) - 1), taps);
}

namespace {

Lowering grid_sample(const Node& node) {
  const Sampler sampler{node.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"}),
                        node.choice("padding_mode", {"zeros", "border", "reflection"}), node.flag("align_corners")};
  return [sampler](const Inputs& in) {
    const array& x = in[0];
    const int rank = rank_of(x) - 2;
    const array grid = widened(with_rank(in[1], rank + 2, "the grid"));
    if (rank < 1 || rank > 5 || grid.shape(-1) != rank || grid.shape(0) != x.shape(0))
      reject("the grid does not fit the input, or has over 5 axes");
    Shape shape(grid.shape().begin(), grid.shape().end() - 1);
    shape.insert(shape.begin() + 1, x.shape(1));
    if (x.size() == 0 || grid.size() == 0) return filled(shape, 0, x.dtype());
    Arrays points;
    for (int axis = 0; axis < rank; ++axis) {
      const auto c = [&](double value) { return scalar_like(value, grid); };
      const array shifted = pick(grid, rank + 1, rank - 1 - axis) + c(1);
      const int size = x.shape(axis + 2);
      points.push_back(sampler.aligns_corners ? shifted * c(0.5) * c(size - 1) : (shifted * c(size) - c(1)) * c(0.5));
    }
    const array images = is_float(type_of(x)) || sampler.mode == "nearest" ? x : mx::astype(x, mx::float64);
    return mx::astype(mx::moveaxis(sampler(mx::moveaxis(images, 1, -1), points), -1, 1), x.dtype());
  };
}

Lowering affine_grid(const Node& node) {
  return [aligns_corners = node.flag("align_corners")](const Inputs& in) {
    const Shape sizes = to_shape(in.integers(1));
    const int rank = static_cast<int>(sizes.size()) - 2;
    if (rank != 2 && rank != 3) reject("the size must have 4 or 5 entries");
    const array theta = widened(with_shape(in[0], {sizes[0], rank, rank + 1}, "theta"));
    const auto column = [&](int i) { return mx::expand_dims(pick(theta, 2, i), axis_range(1, rank + 1)); };
    array grid = column(rank);
    for (int axis = 0; axis < rank; ++axis) {
      const double size = sizes[axis + 2];
      const double span = aligns_corners ? std::max(size - 1, 1.0) : size;
      const array steps = mx::astype(positions(sizes[axis + 2], rank - axis), mx::float64);
      const array line =
          (steps * scalar_like(2, steps) + scalar_like(aligns_corners ? 0 : 1, steps)) / scalar_like(span, steps) -
          scalar_like(1, steps);
      grid = grid + column(rank - 1 - axis) * mx::astype(line, theta.dtype());
    }
    return mx::astype(grid, in[0].dtype());
  };
}

Lowering deform_conv(const Node& node) {
  return [attributes = WindowAttributes(node), groups = node.count("group", 1),
          sets = node.count("offset_group", 1)](const Inputs& in) {
    const array& x = in[0];
    const fused::Window window = attributes.for_convolution(x, in[1], groups);
    const int rank = window.rank();
    const int batch = x.shape(0);
    const int taps = to_size(element_count(window.kernel));
    const int channels = in[1].shape(0);
    if (x.shape(1) % sets != 0 || rank > 5)
      reject("offset_group does not divide the channels, or there are over 5 axes");
    with_shape(in[2], window.result_shape(batch, to_size(int64_t{sets} * taps * rank)), "the offset");
    const Shape shape = window.result_shape(batch, channels);
    array y = filled(shape, 0, x.dtype());
    if (x.size() > 0 && y.size() > 0) {
      // Each set of channels is an image of its own, sampled at [kernel..., output...] points.
      Shape layout = window.kernel;
      layout.insert(layout.begin(), to_size(int64_t{batch} * sets));
      layout.insert(layout.end(), window.output.begin(), window.output.end());
      const array offsets = mx::reshape(widened(in[2]), {layout[0], taps, rank, -1});
      Arrays points;
      for (int i = 0; i < rank; ++i) {
        const auto c = [](int value) { return scalar(value, mx::int64); };
        const array base = positions(window.kernel[i], 2 * rank - 1 - i) * c(window.dilations[i]) +
                           positions(window.output[i], rank - 1 - i) * c(window.strides[i]) - c(window.pads_before[i]);
        points.push_back(mx::reshape(pick(offsets, 2, i), layout) + mx::astype(base, offsets.dtype()));
      }
      const array images = mx::moveaxis(mx::flatten(split_axis(x, 1, {sets, -1}), 0, 1), 1, -1);
      array samples = Sampler()(images, points);
      if (in.has(4)) samples = samples * mx::expand_dims(mx::reshape(widened(in[4]), layout), -1);
      const array columns = mx::reshape(mx::moveaxis(samples, -1, 1), {batch, groups, -1, offsets.shape(3)});
      y = mx::reshape(
          fused::product(mx::reshape(in[1], {groups, channels / groups, -1}), mx::astype(columns, x.dtype())), shape);
    }
    return in.has(3) ? y + mx::expand_dims(with_shape(in[3], {channels}, "the bias"), axis_range(1, rank + 1)) : y;
  };
}

}  // namespace

void declare_sampling(Registry& op) {
  op("GridSample").build(grid_sample);
  op("AffineGrid").host_inputs({1}).build(affine_grid);
  op("DeformConv").build(deform_conv);
}

}  // namespace ortmlx::ops
