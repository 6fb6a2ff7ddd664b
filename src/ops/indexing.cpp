// The Gather family. MLX checks no bounds, so every index passes through a check.
#include "fused/check.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

array gather(const Inputs& in, int64_t given) {
  const array& data = in[0];
  const array& indices = in[1];
  const int axis = to_axis(given, data);
  const int size = data.shape(axis);
  Shape shape = data.shape();
  shape.erase(shape.begin() + axis);
  shape.insert(shape.begin() + axis, indices.shape().begin(), indices.shape().end());

  const auto only = indices.size() == 1 ? scalar_value(indices) : std::nullopt;
  if (only && *only >= -size && *only < size) {
    const auto at = static_cast<int>(*only < 0 ? *only + size : *only);
    return mx::reshape(slice_axis(data, axis, at, at + 1), shape);
  }
  const array checked = fused::checked_indices(indices, size, in.node());
  return element_count(shape) == 0 ? filled(shape, 0, data.dtype()) : mx::take(data, checked, axis);
}

array gather_elements(const Inputs& in, int64_t given) {
  array data = in[0];
  const array& indices = in[1];
  const int axis = to_axis(given, data);
  if (indices.ndim() != data.ndim()) reject("data and indices must have the same rank");
  for (int other = 0; other < rank_of(data); ++other) {
    if (other == axis) continue;
    if (indices.shape(other) > data.shape(other)) reject("indices are larger than data along axis ", other);
    data = slice_axis(data, other, 0, indices.shape(other));
  }
  const array checked = fused::checked_indices(indices, data.shape(axis), in.node());
  return indices.size() == 0 ? filled(indices.shape(), 0, data.dtype()) : mx::take_along_axis(data, checked, axis);
}

array gather_nd(const Inputs& in, int64_t batch_dims) {
  const array& data = in[0];
  const array& indices = in[1];
  const int last = rank_of(indices) - 1;
  if (batch_dims < 0 || batch_dims > last || batch_dims + indices.shape(last) > rank_of(data)) {
    reject("the indices and batch_dims ", batch_dims, " do not fit the data's rank");
  }
  const int batch = static_cast<int>(batch_dims);
  const int indexed = batch + indices.shape(last);
  Arrays coordinates;
  for (int axis = 0; axis < indexed; ++axis) {
    if (axis >= batch) {
      const array column = pick(indices, last, axis - batch);
      coordinates.push_back(fused::checked_indices(column, data.shape(axis), in.node()));
    } else if (data.shape(axis) == indices.shape(axis) || data.shape(axis) == 1) {
      coordinates.push_back(positions(data.shape(axis), last - axis - 1));
    } else {
      reject("data and indices differ in batch axis ", axis);
    }
  }
  Shape shape(indices.shape().begin(), indices.shape().end() - 1);
  shape.insert(shape.end(), data.shape().begin() + indexed, data.shape().end());
  if (element_count(shape) == 0) return filled(shape, 0, data.dtype());
  if (indexed == batch) return mx::broadcast_to(mx::expand_dims(data, axis_range(batch, last)), shape);
  Shape slice = data.shape();
  std::fill_n(slice.begin(), indexed, 1);
  return mx::reshape(mx::gather(data, coordinates, axis_range(0, indexed), slice), shape);
}

array one_hot(const Inputs& in, int64_t given) {
  const int axis = to_axis(given, rank_of(in[0]) + 1);
  const int64_t depth = in.integer(1);
  const array indices = mx::expand_dims(mx::astype(in[0], mx::int64), axis);
  const array classes = positions(depth, rank_of(in[0]) - axis);
  const array values = mx::reshape(in[2], {2});
  return mx::where(indices == classes || indices == classes - scalar(depth, mx::int64), pick(values, 0, 1),
                   pick(values, 0, 0));
}

Lowering reverse_sequence(const Node& node) {
  const int64_t time = node.integer("time_axis", 0);
  if (time < 0 || time > 1 || node.integer("batch_axis", 1) != 1 - time)
    reject("the time and batch axes must be 0 and 1");
  return [axis = static_cast<int>(time)](const Inputs& in) {
    const array& x = in[0];
    if (x.ndim() < 2) reject("the input must have rank 2 or more");
    const array given = fused::checked_positions(with_shape(in[1], {x.shape(1 - axis)}, "sequence_lens"),
                                                 to_size(x.shape(axis) + 1LL), in.node());
    const array lengths = mx::expand_dims(given, axis_range(1, rank_of(x) - 1 + axis));
    const array steps = positions(x.shape(axis), rank_of(x) - 1 - axis);
    const array sources = mx::where(steps < lengths, lengths - steps - scalar(1, mx::int64), steps);
    return x.size() == 0 ? x : mx::take_along_axis(x, sources, axis);
  };
}

Build with_integer(const char* attribute, array (*lowering)(const Inputs&, int64_t), int64_t fallback = 0) {
  return [=](const Node& node) {
    return [lowering, value = node.integer(attribute, fallback)](const Inputs& in) { return lowering(in, value); };
  };
}

}  // namespace

void declare_indexing(Registry& op) {
  op("Gather").narrow_types().build(with_integer("axis", gather));
  op("GatherElements").build(with_integer("axis", gather_elements));
  op("GatherND").build(with_integer("batch_dims", gather_nd));
  op("OneHot").host_inputs({1}).build(with_integer("axis", one_hot, -1));
  op("ReverseSequence").build(reverse_sequence);
}

}  // namespace ortmlx::ops
