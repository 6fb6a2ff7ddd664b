// Operators that write elements at given positions.
#include "fused/check.h"
#include "ops/registry.h"
#include "ops/window_attributes.h"

namespace ortmlx::ops {
namespace {

// `coordinates` index the leading axes of `data` and broadcast together. The updates have their shape,
// followed by the other axes of `data`.
array scatter(const array& data, const Arrays& coordinates, const array& updates, std::string_view reduction) {
  if (updates.size() == 0) return data;
  const auto indexed = static_cast<int>(coordinates.size());
  const int rank = rank_of(updates) - (rank_of(data) - indexed);
  const array slices = mx::expand_dims(updates, axis_range(rank, rank + indexed));
  const Axes axes = axis_range(0, indexed);
  if (reduction == "add") return mx::scatter_add(data, coordinates, slices, axes);
  if (reduction == "mul") return mx::scatter_prod(data, coordinates, slices, axes);
  if (reduction == "max") return mx::scatter_max(data, coordinates, slices, axes);
  if (reduction == "min") return mx::scatter_min(data, coordinates, slices, axes);
  return mx::scatter(data, coordinates, slices, axes);
}

std::string reduction_of(const Node& node) { return node.choice("reduction", {"none", "add", "mul", "max", "min"}); }

// The coordinates of every element of `shape`.
Arrays grid_of(const Shape& shape) {
  Arrays coordinates;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    coordinates.push_back(positions(shape[axis], static_cast<int>(shape.size() - axis - 1)));
  return coordinates;
}

Lowering scatter_elements(const Node& node) {
  return [given = node.integer("axis", 0), reduction = reduction_of(node)](const Inputs& in) {
    const array& data = in[0];
    const array& indices = with_rank(in[1], rank_of(data), "indices");
    const int axis = to_axis(given, data);
    for (int other = 0; other < rank_of(data); ++other) {
      if (other != axis && indices.shape(other) > data.shape(other))
        reject("indices are larger than data along axis ", other);
    }
    Arrays coordinates = grid_of(indices.shape());
    coordinates[axis] = fused::checked_indices(indices, data.shape(axis), in.node());
    return scatter(data, coordinates, with_shape(in[2], indices.shape(), "updates"), reduction);
  };
}

Lowering scatter_nd(const Node& node) {
  return [reduction = reduction_of(node)](const Inputs& in) {
    const array& data = in[0];
    const array& indices = in[1];
    const int last = rank_of(indices) - 1;
    if (last < 0 || indices.shape(last) > rank_of(data)) reject("the indices do not fit the data's rank");
    Shape shape(indices.shape().begin(), indices.shape().end() - 1);
    // A leading axis lets tuples of no index at all address the whole tensor.
    Arrays coordinates{filled(shape, 0, mx::int64)};
    for (int axis = 0; axis < indices.shape(last); ++axis) {
      const array column = pick(indices, last, axis);
      coordinates.push_back(fused::checked_indices(column, data.shape(axis), in.node()));
    }
    shape.insert(shape.end(), data.shape().begin() + indices.shape(last), data.shape().end());
    return mx::squeeze(scatter(mx::expand_dims(data, 0), coordinates, with_shape(in[2], shape, "updates"), reduction),
                       0);
  };
}

Lowering tensor_scatter(const Node& node) {
  return [given = node.integer("axis", -2),
          wraps = node.choice("mode", {"linear", "circular"}) == "circular"](const Inputs& in) {
    const array& cache = in[0];
    const int axis = to_axis(given, cache);
    Shape shape = cache.shape();
    shape[axis] = with_rank(in[1], rank_of(cache), "update").shape(axis);
    if (axis == 0 || shape[axis] > cache.shape(axis)) reject("the update does not fit the cache along axis ", axis);
    if (with_shape(in[1], shape, "update").size() == 0) return cache;
    Arrays coordinates = grid_of({shape.begin(), shape.begin() + axis + 1});
    array& at = coordinates[axis];
    if (in.has(2)) at = at + mx::expand_dims(with_shape(in[2], {shape[0]}, "write_indices"), axis_range(1, axis + 1));
    at = wraps ? mx::remainder(at, scalar_like(cache.shape(axis), at))
               : fused::checked_positions(at, cache.shape(axis), in.node());
    return scatter(cache, coordinates, in[1], "none");
  };
}

Lowering max_unpool(const Node& node) {
  return [attributes = WindowAttributes(node)](const Inputs& in) {
    const array& x = in[0];
    const fused::Window window = attributes.given(x, attributes.kernel());
    std::vector<int64_t> sizes{x.shape(0), x.shape(1)};
    for (int i = 0; i < window.rank(); ++i) {
      sizes.push_back((x.shape(i + 2) - 1LL) * window.strides[i] + window.kernel[i] - window.pads_before[i] -
                      window.pads_after[i]);
    }
    const Shape shape = to_shape(in.integers_or(2, sizes));
    const int count = to_size(element_count(shape));
    const array at = fused::checked_positions(with_shape(in[1], x.shape(), "the indices"), count, in.node());
    return mx::reshape(scatter(filled({count}, 0, x.dtype()), {at}, x, "none"), shape);
  };
}

Lowering col2im(const Node& node) {
  return [attributes = WindowAttributes(node)](const Inputs& in) {
    const array& columns = with_rank(in[0], 3, "the input");
    Shape shape = to_shape(in.integers(1));
    const int area = to_size(element_count(shape));
    shape.insert(shape.begin(), 2, 1);
    const array pixels = mx::reshape(positions(area), shape);
    const fused::Window window = attributes.over(pixels, to_shape(in.integers(2)));
    const int taps = to_size(element_count(window.kernel));
    const int blocks = to_size(element_count(window.output));
    if (columns.shape(1) % taps != 0 || columns.shape(2) != blocks)
      reject("the input is not ", blocks, " blocks of ", taps, " taps");
    shape[0] = columns.shape(0);
    shape[1] = columns.shape(1) / taps;
    if (columns.size() == 0) return filled(shape, 0, columns.dtype());
    // What falls on the padding goes to one spare pixel.
    const array at = mx::transpose(mx::reshape(window.patches(pixels, scalar(area, mx::int64)), {blocks, taps}));
    const array updates = mx::moveaxis(mx::reshape(widened(columns), {-1, taps, blocks}), 0, 2);
    const array sums =
        scatter(filled({to_size(area + 1LL), updates.shape(2)}, 0, updates.dtype()), {at}, updates, "add");
    return mx::astype(mx::reshape(mx::transpose(slice_axis(sums, 0, 0, area)), shape), columns.dtype());
  };
}

}  // namespace

void declare_scatters(Registry& op) {
  op("Scatter").build(scatter_elements);
  op("ScatterElements").build(scatter_elements);
  op("ScatterND").build(scatter_nd);
  op("TensorScatter").narrow_types().build(tensor_scatter);
  op("MaxUnpool").host_inputs({2}).build(max_unpool);
  op("Col2Im").host_inputs({1, 2}).build(col2im);
}

}  // namespace ortmlx::ops
