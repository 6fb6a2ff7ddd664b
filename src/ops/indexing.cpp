// The Gather family. MLX checks no bounds, so every index passes through a check.
#include "fused/pointwise.h"
#include "ops/registry.h"
#include "ops/slicing.h"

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
      const array column = mx::squeeze(slice_axis(indices, last, axis - batch, axis - batch + 1), last);
      coordinates.push_back(fused::checked_indices(column, data.shape(axis), in.node()));
    } else if (data.shape(axis) == indices.shape(axis) || data.shape(axis) == 1) {
      coordinates.push_back(mx::expand_dims(mx::arange(data.shape(axis), mx::int64), axis_range(1, last - axis)));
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

Build with_integer(const char* attribute, array (*lowering)(const Inputs&, int64_t)) {
  return [=](const Node& node) {
    return [lowering, value = node.integer(attribute, 0)](const Inputs& in) { return lowering(in, value); };
  };
}

}  // namespace

void declare_indexing(Registry& op) {
  op("Gather").build(with_integer("axis", gather));
  op("GatherElements").build(with_integer("axis", gather_elements));
  op("GatherND").build(with_integer("batch_dims", gather_nd));
}

}  // namespace ortmlx::ops
