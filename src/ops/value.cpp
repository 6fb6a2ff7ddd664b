#include "ops/value.h"

#include "fused/check.h"

namespace ortmlx::ops {

const array& Inputs::operator[](size_t index) const {
  if (!has(index)) reject("input ", index, " is missing");
  return *values_[index];
}

Arrays Inputs::all() const {
  Arrays arrays;
  for (size_t index = 0; index < values_.size(); ++index) arrays.push_back((*this)[index]);
  return arrays;
}

WeightPtr Inputs::host(size_t index, bool single) const {
  WeightPtr weight = weight_of((*this)[index]);
  if (!weight) fail("input ", index, " is read on the host but not declared as a host input");
  if (single && weight->count() != 1) reject("input ", index, " must hold one element");
  return weight;
}

std::vector<int64_t> Inputs::integers(size_t index) const { return host(index, false)->integers(); }

std::vector<int64_t> Inputs::integers_or(size_t index, const std::vector<int64_t>& fallback) const {
  return has(index) ? integers(index) : fallback;
}

int64_t Inputs::integer(size_t index) const { return host(index, true)->integers()[0]; }

std::vector<double> Inputs::numbers(size_t index) const { return host(index, false)->numbers(); }

double Inputs::number(size_t index) const { return host(index, true)->numbers()[0]; }

std::string Inputs::describe() const {
  std::string list;
  for (const Value& value : values_) {
    list += list.empty() ? "" : ", ";
    list += value ? name_of(type_of(*value)) + bracketed(value->shape()) : "none";
  }
  return list;
}

int to_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) reject("axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Axes to_axes(std::span<const int64_t> axes, int rank) {
  Axes result;
  for (const int64_t given : axes) {
    const int axis = to_axis(given, rank);
    if (std::ranges::contains(result, axis)) reject("axes ", bracketed(axes), " repeat an axis");
    result.push_back(axis);
  }
  return result;
}

array with_rank(const array& x, int rank, std::string_view name) {
  if (rank_of(x) != rank) reject(name, " must have rank ", rank);
  return x;
}

array with_shape(const array& x, const Shape& shape, std::string_view name) {
  if (x.shape() != shape) reject(name, " must have shape ", bracketed(shape));
  return x;
}

array rows_at(const array& matrix, const array& at, const Inputs& in) {
  return mx::take(matrix, fused::checked_positions(at, with_rank(matrix, 2, "a table").shape(0), in.node()), 0);
}

array positions(int64_t size, int trailing) {
  return mx::expand_dims(mx::arange(to_size(size), mx::int64), axis_range(1, trailing + 1));
}

}  // namespace ortmlx::ops
