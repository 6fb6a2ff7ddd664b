// Operators that read or change a tensor's shape and keep its elements.
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

array reshape(const array& x, std::vector<int64_t> sizes, bool allow_zero) {
  const std::string asked = bracketed(sizes);
  for (size_t axis = 0; axis < sizes.size() && !allow_zero; ++axis) {
    if (sizes[axis] != 0) continue;
    if (axis >= x.ndim()) reject("shape ", asked, " copies a dimension that the input lacks");
    sizes[axis] = x.shape(static_cast<int>(axis));
  }
  const auto count = static_cast<int64_t>(x.size());
  if (const auto inferred = std::ranges::find(sizes, -1); inferred != sizes.end()) {
    *inferred = 1;
    const int64_t known = element_count(to_shape(sizes));
    if (known == 0) reject("shape ", asked, " leaves its -1 undetermined");
    *inferred = count / known;
  }
  const Shape shape = to_shape(sizes);
  if (element_count(shape) != count) reject(count, " elements do not fit shape ", asked);
  return mx::reshape(x, shape);
}

array flatten(const array& x, int64_t given) {
  const auto split = x.shape().begin() + (given == rank_of(x) ? given : to_axis(given, x));
  const std::array sizes{element_count({x.shape().begin(), split}), element_count({split, x.shape().end()})};
  return mx::reshape(x, to_shape(sizes));
}

array shape_of(const array& x, int64_t start, int64_t end) {
  const int64_t rank = rank_of(x);
  const auto clamped = [&](int64_t at) { return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank); };
  const auto* first = x.shape().begin();
  return constant(std::vector<int64_t>(first + clamped(start), first + std::max(clamped(start), clamped(end))));
}

array tile(const array& x, const std::vector<int64_t>& repeats) {
  if (repeats.size() != x.ndim()) reject("repeats ", bracketed(repeats), " needs one entry for each axis");
  const Shape counts = to_shape(repeats);
  std::vector<int64_t> sizes(x.ndim());
  for (int axis = 0; axis < rank_of(x); ++axis) sizes[axis] = repeats[axis] * x.shape(axis);
  const Shape shape = to_shape(sizes);
  return element_count(shape) == 0 ? filled(shape, 0, x.dtype()) : mx::tile(x, {counts.begin(), counts.end()});
}

// Reshapes an image to `split`, permutes it and merges the axes again.
array move_blocks(const array& x, const Shape& split, const Axes& order, const std::vector<int64_t>& merged) {
  return mx::reshape(mx::transpose(mx::reshape(x, split), order), to_shape(merged));
}

Build block_mover(bool to_space) {
  return [to_space](const Node& node) {
    const int64_t size = node.get<int64_t>("blocksize");
    if (size < 1 || size > 32767) reject("blocksize ", size, " is out of range");
    return [=, depth_first = node.choice("mode", {"DCR", "CRD"}) == "DCR"](const Inputs& in) {
      const array& x = in[0];
      if (x.ndim() != 4) reject("the input must have rank 4");
      const int b = static_cast<int>(size);
      const int n = x.shape(0), c = x.shape(1), h = x.shape(2), w = x.shape(3);
      if (to_space ? c % (b * b) != 0 : h % b != 0 || w % b != 0) reject("blocksize ", b, " does not divide the input");
      if (!to_space) {
        return move_blocks(x, {n, c, h / b, b, w / b, b}, depth_first ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4},
                           {n, c * size * size, h / b, w / b});
      }
      const int d = c / (b * b);
      return depth_first ? move_blocks(x, {n, b, b, d, h, w}, {0, 3, 4, 1, 5, 2}, {n, d, h * size, w * size})
                         : move_blocks(x, {n, d, b, b, h, w}, {0, 1, 4, 2, 5, 3}, {n, d, h * size, w * size});
    };
  };
}

}  // namespace

void declare_shapes(Registry& op) {
  op("Identity").host_step([](const HostCall& in) { return in.inputs; }).lower([](const Inputs& in) { return in[0]; });
  op("Shape").narrow_types().shapes_only().build([](const Node& node) {
    return [start = node.integer("start", 0), end = node.integer("end", INT32_MAX)](const Inputs& in) {
      return shape_of(in[0], start, end);
    };
  });
  op("Size").narrow_types().shapes_only().lower([](const Inputs& in) { return scalar(in[0].size(), mx::int64); });
  op("Reshape").narrow_types().opsets(5).host_inputs({1}).build([](const Node& node) {
    return
        [allow_zero = node.flag("allowzero")](const Inputs& in) { return reshape(in[0], in.integers(1), allow_zero); };
  });
  op("Flatten").narrow_types().build([](const Node& node) {
    return [axis = node.integer("axis", 1)](const Inputs& in) { return flatten(in[0], axis); };
  });
  op("Squeeze").narrow_types().host_inputs({1}).build([](const Node& node) {
    return [listed = node.integers("axes")](const Inputs& in) {
      const Axes axes = to_axes(in.integers_or(1, listed), rank_of(in[0]));
      return axes.empty() ? mx::squeeze(in[0]) : mx::squeeze(in[0], axes);
    };
  });
  op("Unsqueeze").narrow_types().host_inputs({1}).build([](const Node& node) {
    return [listed = node.integers("axes")](const Inputs& in) {
      const auto axes = in.integers_or(1, listed);
      return mx::expand_dims(in[0], to_axes(axes, rank_of(in[0]) + static_cast<int>(axes.size())));
    };
  });
  op("Transpose").narrow_types().build([](const Node& node) {
    return [order = node.integers("perm")](const Inputs& in) {
      return order.empty() ? mx::transpose(in[0]) : mx::transpose(in[0], to_axes(order, rank_of(in[0])));
    };
  });
  op("Expand").narrow_types().host_inputs({1}).lower([](const Inputs& in) {
    return mx::broadcast_to(in[0], mx::broadcast_shapes(in[0].shape(), to_shape(in.integers(1))));
  });
  op("Tile").narrow_types().opsets(6).host_inputs({1}).lower(
      [](const Inputs& in) { return tile(in[0], in.integers(1)); });
  op("DepthToSpace").build(block_mover(/*to_space=*/true));
  op("SpaceToDepth").build(block_mover(/*to_space=*/false));
}

}  // namespace ortmlx::ops
