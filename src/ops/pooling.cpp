// Pooling over windows and over whole images.
#include "fused/statistics.h"
#include "ops/registry.h"
#include "ops/window_attributes.h"

namespace ortmlx::ops {
namespace {

using Kind = fused::Pool::Kind;

// The flat position in x of each window's first greatest element.
array max_positions(const array& x, const array& greatest, const fused::Window& window, bool column_major) {
  if (greatest.size() == 0 || x.size() == 0) return filled(greatest.shape(), 0, mx::int64);
  const int rank = window.rank();
  const Shape image(x.shape().begin() + 2, x.shape().end());
  const int64_t area = element_count(image);
  const array flat = mx::reshape(positions(area), image);

  const Axes taps = axis_range(rank + 2, 2 * rank + 2);
  const array values = window.patches(x, lowest(x.dtype()));
  const array wins = values == mx::expand_dims(greatest, taps) || mx::isnan(values);
  const array places = window.patches(mx::expand_dims(flat, {0, 1}), integer(area - 1));
  array position = mx::min(mx::where(wins, places, integer(area - 1)), taps);
  if (column_major) {
    const Shape reversed(image.rbegin(), image.rend());
    position = mx::take(mx::flatten(mx::transpose(mx::reshape(flat, reversed))), position);
  }
  const array images = mx::reshape(positions(int64_t{x.shape(0)} * x.shape(1)), {x.shape(0), x.shape(1)});
  return position + mx::expand_dims(images * integer(area), axis_range(2, rank + 2));
}

// The p-norm, given a way to sum the terms of each result.
template <class Sum>
array p_norm(const array& x, int64_t p, Sum sum) {
  const array wide = mx::abs(widened(x));
  const auto raised = [&](const array& base, double exponent) { return mx::power(base, scalar_like(exponent, base)); };
  const auto exponent = static_cast<double>(p);
  return mx::astype(p == 2 ? mx::sqrt(sum(mx::square(wide))) : raised(sum(raised(wide, exponent)), 1 / exponent),
                    x.dtype());
}

Axes spatial_axes(const array& x) {
  if (x.ndim() < 2) reject("the input must have a channel axis");
  return axis_range(2, rank_of(x));
}

}  // namespace

void declare_pooling(Registry& op) {
  op("MaxPool").build([](const Node& node) {
    return [attributes = WindowAttributes(node), wants_positions = node.has_output(1),
            column_major = node.flag("storage_order")](const Inputs& in) {
      const fused::Window window = attributes.over(in[0], attributes.kernel());
      Arrays outputs{fused::pool(in[0], window, Kind::max)};
      if (wants_positions) outputs.push_back(max_positions(in[0], outputs[0], window, column_major));
      return outputs;
    };
  });
  op("AveragePool").build([](const Node& node) {
    return [attributes = WindowAttributes(node),
            kind = node.flag("count_include_pad") ? Kind::mean_with_padding : Kind::mean](const Inputs& in) {
      return fused::pool(in[0], attributes.over(in[0], attributes.kernel()), kind);
    };
  });
  op("LpPool").opsets(2).build([](const Node& node) {
    return [attributes = WindowAttributes(node), p = node.integer("p", 2)](const Inputs& in) {
      fused::Window window = attributes.over(in[0], attributes.kernel());
      for (int axis = 0; axis < window.rank(); ++axis)
        window.pads_after[axis] = window.overhang(axis, in[0].shape(axis + 2));
      return p_norm(in[0], p, [&](const array& terms) {
        return fused::pool(terms, window, Kind::mean_with_padding) * scalar_like(element_count(window.kernel), terms);
      });
    };
  });
  op("GlobalAveragePool").lower([](const Inputs& in) { return fused::mean(in[0], spatial_axes(in[0])); });
  op("GlobalMaxPool").lower([](const Inputs& in) { return mx::max(in[0], spatial_axes(in[0]), /*keepdims=*/true); });
  op("GlobalLpPool").opsets(2).build([](const Node& node) {
    return [p = node.integer("p", 2)](const Inputs& in) {
      return p_norm(in[0], p,
                    [](const array& terms) { return mx::sum(terms, spatial_axes(terms), /*keepdims=*/true); });
    };
  });
}

}  // namespace ortmlx::ops
