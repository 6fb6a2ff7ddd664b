// Reductions, ArgMax and ArgMin, and running sums and products.
#include "fused/statistics.h"
#include "ops/arithmetic.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// Keeps the reduced axes. The result may have a wider type than x.
using Reduction = array (*)(const array& x, const Axes& axes);

Shape reduced_shape(const array& x, const Axes& axes) {
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  return shape;
}

array sum_of(const array& x, const Axes& axes) {
  if (x.size() == 0) return filled(reduced_shape(x, axes), 0, widened(x).dtype());
  return mx::sum(widened(x), axes, /*keepdims=*/true);
}

array product(const array& x, const Axes& axes) {
  if (x.size() == 0) return filled(reduced_shape(x, axes), 1, x.dtype());
  return mx::prod(widened(x), axes, /*keepdims=*/true);
}

array greatest(const array& x, const Axes& axes) {
  if (x.size() == 0) return mx::broadcast_to(lowest(x.dtype()), reduced_shape(x, axes));
  return mx::max(x, axes, /*keepdims=*/true);
}

array least(const array& x, const Axes& axes) {
  if (x.size() == 0) return mx::broadcast_to(highest(x.dtype()), reduced_shape(x, axes));
  return mx::min(x, axes, /*keepdims=*/true);
}

array mean(const array& x, const Axes& axes) {
  if (is_float(type_of(x))) return fused::mean(x, axes);
  const array total = sum_of(x.itemsize() < 8 ? mx::astype(x, mx::int64) : x, axes);
  return x.size() == 0 ? total : truncating_divide(total, scalar_like(x.size() / total.size(), total));
}

array log_sum_exp(const array& x, const Axes& axes) {
  const array wide = as_floats(x);
  const array top = greatest(wide, axes);
  const array shift = mx::where(mx::abs(top) == highest(top.dtype()), scalar_like(0, top), top);
  return mx::log(sum_of(mx::exp(wide - shift), axes)) + shift;
}

Build reduce_with(Reduction reduction) {
  return [reduction](const Node& node) {
    return [reduction, listed = node.integers("axes"), keep = node.flag("keepdims", true),
            none_means_none = node.flag("noop_with_empty_axes")](const Inputs& in) {
      const array& x = in[0];
      std::vector<int64_t> given = in.integers_or(1, listed);
      for (int64_t& axis : given) axis = to_axis(axis, x);
      std::ranges::sort(given);
      Axes axes(given.begin(), std::unique(given.begin(), given.end()));
      if (axes.empty() && !none_means_none) axes = axis_range(0, rank_of(x));
      const array result = mx::astype(reduction(x, axes), x.dtype());
      return keep ? result : mx::squeeze(result, axes);
    };
  };
}

// As in NumPy, a NaN counts as the extreme.
Build position_of(Reduction extreme) {
  return [extreme](const Node& node) {
    return [extreme, given = node.integer("axis", 0), keep = node.flag("keepdims", true),
            last = node.flag("select_last_index")](const Inputs& in) {
      const array& x = in[0];
      const Axes axis{to_axis(given, x)};
      const int size = x.shape(axis[0]);
      if (size == 0) reject("axis ", axis[0], " is empty");
      const array positions = mx::expand_dims(mx::arange(size, mx::int32), axis_range(1, rank_of(x) - axis[0]));
      const array candidates =
          mx::where(x == extreme(x, axis) || mx::isnan(x), positions, scalar(last ? 0 : size, mx::int32));
      const array result = mx::astype(last ? greatest(candidates, axis) : least(candidates, axis), mx::int64);
      return keep ? result : mx::squeeze(result, axis);
    };
  };
}

Build running(bool multiplies) {
  return [multiplies](const Node& node) {
    return [multiplies, reverse = node.flag("reverse"), inclusive = !node.flag("exclusive")](const Inputs& in) {
      const array x = widened(in[0]);
      const int axis = to_axis(in.integer(1), x);
      return mx::astype(multiplies ? mx::cumprod(x, axis, reverse, inclusive) : mx::cumsum(x, axis, reverse, inclusive),
                        in[0].dtype());
    };
  };
}

}  // namespace

void declare_reductions(Registry& op) {
  for (const auto& [name, reduction] : std::initializer_list<std::pair<const char*, Reduction>>{
           {"ReduceSum", sum_of},
           {"ReduceProd", product},
           {"ReduceMax", greatest},
           {"ReduceMin", least},
           {"ReduceMean", mean},
           {"ReduceLogSumExp", log_sum_exp},
           {"ReduceL1", [](const array& x, const Axes& axes) { return sum_of(mx::abs(x), axes); }},
           {"ReduceL2",
            [](const array& x, const Axes& axes) { return mx::sqrt(sum_of(mx::square(as_floats(x)), axes)); }},
           {"ReduceLogSum", [](const array& x, const Axes& axes) { return mx::log(sum_of(as_floats(x), axes)); }},
           {"ReduceSumSquare",
            [](const array& x, const Axes& axes) { return sum_of(mx::square(widened(x)), axes); }}}) {
    op(name).host_inputs({1}).build(reduce_with(reduction));
  }
  op("ArgMax").build(position_of(greatest));
  op("ArgMin").build(position_of(least));
  op("CumSum").host_inputs({1}).build(running(/*multiplies=*/false));
  op("CumProd").host_inputs({1}).build(running(/*multiplies=*/true));
}

}  // namespace ortmlx::ops
