// Slice, Split, Concat, Pad CenterCropPad and Trilu.
#include "ops/slicing.h"

#include <numeric>

#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

using Integers = std::vector<int64_t>;

constexpr int64_t kLargestSize = INT32_MAX;

array slice(const array& x, const Integers& starts, const Integers& ends, const Integers& listed, Integers steps) {
  const size_t count = starts.size();
  const Axes axes = listed.empty() ? axis_range(0, static_cast<int>(count)) : to_axes(listed, rank_of(x));
  if (steps.empty()) steps.assign(count, 1);
  if (ends.size() != count || axes.size() != count || steps.size() != count || count > x.ndim()) {
    reject("starts ", bracketed(starts), ", ends ", bracketed(ends), ", axes and steps do not match");
  }
  Shape first(x.ndim(), 0);
  Shape stop = x.shape();
  Shape stride(x.ndim(), 1);
  for (size_t i = 0; i < count; ++i) {
    const int axis = axes[i];
    const int64_t size = x.shape(axis);
    if (steps[i] == 0) reject("a step cannot be 0");
    if (size == 0) continue;
    const bool forward = steps[i] > 0;
    const auto position = [&](int64_t at, int64_t least) {
      return std::clamp(at < 0 ? at + size : at, least, forward ? size : size - 1);
    };
    const int64_t end = position(ends[i], forward ? 0 : -1);
    first[axis] = static_cast<int>(position(starts[i], 0));
    stop[axis] = static_cast<int>(end < 0 ? -size - 1 : end);  // MLX reads -1 as the last element.
    stride[axis] = static_cast<int>(std::clamp(steps[i], -size, size));
  }
  return mx::slice(x, first, stop, stride);
}

Arrays split(const array& x, int axis, Integers sizes, int64_t parts) {
  const int64_t length = x.shape(axis);
  for (int64_t part = 0, even = ceil_div(length, parts), count = sizes.empty() ? parts : 0; part < count; ++part) {
    sizes.push_back(std::clamp<int64_t>(length - part * even, 0, even));
  }
  const Shape pieces = to_shape(sizes);
  if (std::ssize(sizes) != parts || std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) != length) {
    reject("sizes ", bracketed(sizes), " do not split ", length, " elements into ", parts, " outputs");
  }
  Arrays results;
  int start = 0;
  for (const int size : pieces) {
    results.push_back(slice_axis(x, axis, start, start + size));
    start += size;
  }
  return results;
}

array concatenate(Arrays parts, int64_t given) {
  const int axis = to_axis(given, parts[0]);
  int64_t length = 0;
  for (const array& part : parts) length += part.ndim() == parts[0].ndim() ? part.shape(axis) : 0;
  if (length > kLargestSize) reject("the joined axis would have ", length, " elements");
  return mx::concatenate(std::move(parts), axis);
}

// Where element `at` of a padded axis comes from.
int64_t source_index(int64_t at, int64_t size, std::string_view mode) {
  if (mode == "edge" || size == 1) return std::clamp<int64_t>(at, 0, size - 1);
  const int64_t period = mode == "wrap" ? size : 2 * size - 2;
  const int64_t phase = (at % period + period) % period;
  return phase < size ? phase : period - phase;
}

array pad_by_repeating(const array& x, int axis, int64_t before, int64_t after, std::string_view mode) {
  const array kept = pad_axis(x, axis, std::min<int64_t>(before, 0), std::min<int64_t>(after, 0), scalar_like(0, x));
  const int64_t size = kept.shape(axis);
  const auto margin = [&](int64_t first, int64_t count) {
    if (count <= 0) return slice_axis(kept, axis, 0, 0);
    if (size == 0) reject("an empty axis cannot be padded in mode '", mode, "'");
    Integers sources(to_shape(std::array{count})[0]);
    for (int64_t i = 0; i < count; ++i) sources[i] = source_index(first + i, size, mode);
    // A margin within one period is a view.
    const int64_t step = count > 1 ? sources[1] - sources[0] : 0;
    const auto is_uneven = [&](int64_t a, int64_t b) { return b - a != step; };
    if (std::abs(step) > 1 || std::ranges::adjacent_find(sources, is_uneven) != sources.end())
      return mx::take(kept, constant(sources), axis);
    const auto [low, high] = std::ranges::minmax(sources);
    const array part = slice_axis(kept, axis, to_size(low), to_size(high + 1));
    Shape shape = kept.shape();
    shape[axis] = to_size(count);
    return step < 0 ? mx::flip(part, axis) : mx::broadcast_to(part, shape);
  };
  return concatenate({margin(-before, before), kept, margin(size, after)}, axis);
}

array pad(array x, const Integers& pads, const Axes& axes, std::string_view mode, const array& fill) {
  if (pads.size() != 2 * axes.size()) reject("pads ", bracketed(pads), " needs two entries for each axis");
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t before = pads[i];
    const int64_t after = pads[i + axes.size()];
    if (before == 0 && after == 0) continue;
    x = mode == "constant" ? pad_axis(x, axes[i], before, after, fill)
                           : pad_by_repeating(x, axes[i], before, after, mode);
  }
  return x;
}

array triangle(const array& x, int64_t offset, bool upper) {
  if (x.ndim() < 2) reject("the input must have rank 2 or more");
  const array diagonal = positions(x.shape(-1)) - positions(x.shape(-2), 1);
  const array limit = scalar(offset, mx::int64);
  return mx::where(upper ? diagonal >= limit : diagonal <= limit, x, scalar_like(0, x));
}

}  // namespace

array for_each_position(const array& x, int axis, int64_t block, int size) {
  const int length = to_size(std::clamp<int64_t>(block, 1, std::max(size, 1)));
  if (x.shape(axis) != ceil_div(size, length))
    reject("there must be a scale for each of ", ceil_div(size, length), " blocks");
  return slice_axis(mx::repeat(x, length, axis), axis, 0, size);
}

array pad_axis(const array& x, int axis, int64_t before, int64_t after, const array& fill) {
  const int64_t size = x.shape(axis);
  if (std::max(before, after) > kLargestSize || std::min(before, after) < -kLargestSize || size + before + after < 0 ||
      size + before + after > kLargestSize) {
    reject("an axis of size ", size, " cannot be padded by ", before, " and ", after);
  }
  const auto low = static_cast<int>(std::max<int64_t>(before, 0));
  const auto high = static_cast<int>(std::max<int64_t>(after, 0));
  const array padded = low + high == 0 ? x : mx::pad(x, {axis}, {low}, {high}, fill);
  const auto start = static_cast<int>(low - before);
  return slice_axis(padded, axis, start, static_cast<int>(start + size + before + after));
}

void declare_slicing(Registry& op) {
  op("Slice").opsets(1, 9).build([](const Node& node) {
    return [starts = node.integers("starts"), ends = node.integers("ends"),
            axes = node.integers("axes")](const Inputs& in) { return slice(in[0], starts, ends, axes, {}); };
  });
  op("Slice").opsets(10).host_inputs({1, 2, 3, 4}).lower([](const Inputs& in) {
    return slice(in[0], in.integers(1), in.integers(2), in.integers_or(3, {}), in.integers_or(4, {}));
  });
  op("Split").narrow_types().opsets(2).host_inputs({1}).build([](const Node& node) {
    return [axis = node.integer("axis", 0), listed = node.integers("split"), parts = std::ssize(node.outputs),
            may_be_uneven = node.opset >= 18](const Inputs& in) {
      const Integers sizes = in.integers_or(1, listed);
      const int along = to_axis(axis, in[0]);
      if (sizes.empty() && !may_be_uneven && in[0].shape(along) % parts != 0) {
        reject("axis ", along, " does not split into ", parts, " equal parts");
      }
      return split(in[0], along, sizes, parts);
    };
  });
  op("Concat").narrow_types().opsets(4).extends({{0, 0}}).build([](const Node& node) {
    return [axis = node.get<int64_t>("axis")](const Inputs& in) { return concatenate(in.all(), axis); };
  });
  op("Pad").narrow_types().opsets(2).host_inputs({1, 3}).build([](const Node& node) {
    return [mode = node.choice("mode", {"constant", "reflect", "edge", "wrap"}), listed = node.integers("pads"),
            value = node.number("value", 0)](const Inputs& in) {
      const array& x = in[0];
      const Axes axes = in.has(3) ? to_axes(in.integers(3), rank_of(x)) : axis_range(0, rank_of(x));
      const array fill = in.has(2) && in[2].size() > 0 ? mx::reshape(in[2], {}) : scalar_like(value, x);
      return pad(x, in.integers_or(1, listed), axes, mode, fill);
    };
  });
  op("CenterCropPad").host_inputs({1}).build([](const Node& node) {
    return [listed = node.integers("axes")](const Inputs& in) {
      array x = in[0];
      const Axes axes = listed.empty() ? axis_range(0, rank_of(x)) : to_axes(listed, rank_of(x));
      const Shape sizes = to_shape(in.integers(1));
      if (sizes.size() != axes.size()) reject("shape ", bracketed(sizes), " needs one entry for each axis");
      for (size_t i = 0; i < axes.size(); ++i) {
        const int growth = sizes[i] - x.shape(axes[i]);
        x = pad_axis(x, axes[i], growth / 2, growth - growth / 2, scalar_like(0, x));
      }
      return x;
    };
  });
  op("Trilu").host_inputs({1}).build([](const Node& node) {
    return [upper = node.flag("upper", true)](const Inputs& in) {
      return triangle(in[0], in.has(1) ? in.integer(1) : 0, upper);
    };
  });
}

}  // namespace ortmlx::ops
