// What flows into and out of a lowering.
#pragma once

#include "core/mlx.h"
#include "tape/leaves.h"

namespace ortmlx::ops {

// A tensor, or nothing for an omitted optional. A tensor whose elements are known while planning is a
// constant node, so the same lowerings serve shape arithmetic and data.
using Value = std::optional<array>;

class Inputs {
 public:
  Inputs(std::vector<Value> values, const std::string& node, Value hidden = std::nullopt)
      : values_(std::move(values)), node_(node), hidden_(std::move(hidden)) {}

  const array& operator[](size_t index) const;
  bool has(size_t index) const { return index < values_.size() && values_[index].has_value(); }
  Value optional(size_t index) const { return has(index) ? values_[index] : std::nullopt; }
  Arrays all() const;

  // The elements of an input that the operator declared as a host input.
  std::vector<int64_t> integers(size_t index) const;
  std::vector<int64_t> integers_or(size_t index, const std::vector<int64_t>& fallback) const;
  int64_t integer(size_t index) const;
  std::vector<double> numbers(size_t index) const;
  double number(size_t index) const;

  // For an operator that draws random numbers: a uint64 that is new in each run.
  const array& key() const { return hidden_.value(); }

  // For an operator whose caches are passed by reference: a row of bytes that holds a Cache, for each.
  const array& caches() const { return hidden_.value(); }

  // For lowering one operator in terms of another.
  Inputs with(std::vector<Value> values) const { return {std::move(values), node_, hidden_}; }

  // The node's label, for errors found at run time.
  const std::string& node() const { return node_; }

  // Types and shapes, for errors found while planning.
  std::string describe() const;

 private:
  WeightPtr host(size_t index, bool single) const;

  std::vector<Value> values_;
  const std::string& node_;
  Value hidden_;
};

// One array or several. Those that the node does not name are never computed.
struct Outputs {
  Outputs(array single) : arrays{std::move(single)} {}     // NOLINT(google-explicit-constructor)
  Outputs(Arrays several) : arrays(std::move(several)) {}  // NOLINT(google-explicit-constructor)
  Arrays arrays;
};

// An axis in [0, rank), given one in [-rank, rank).
int to_axis(int64_t axis, int rank);
inline int to_axis(int64_t axis, const array& x) { return to_axis(axis, rank_of(x)); }

// The same for a list, which may not repeat an axis.
Axes to_axes(std::span<const int64_t> axes, int rank);

// Refuses a tensor of another rank or shape. `name` is what the operator's schema calls it.
array with_rank(const array& x, int rank, std::string_view name);
array with_shape(const array& x, const Shape& shape, std::string_view name);

inline array integer(int64_t value) { return scalar(value, mx::int64); }
inline array singles(const array& x) { return mx::astype(x, mx::float32); }

// Half precision as float32, and integers as float64.
inline array as_floats(const array& x) { return is_float(type_of(x)) ? widened(x) : mx::astype(x, mx::float64); }

// The rows of a matrix at positions that are checked when the model runs.
array rows_at(const array& matrix, const array& at, const Inputs& in);

// 0, 1, ..., size - 1 as int64, followed by `trailing` axes of size 1.
array positions(int64_t size, int trailing = 0);

}  // namespace ortmlx::ops
