// MLX under the names that this project uses, and the bridge between its types and ONNX's.
#pragma once

#include <mlx/mlx.h>
#include <mlx/primitives.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/node_map.h"
#include "core/type.h"

namespace ortmlx {

namespace mx = mlx::core;
using mx::array;
using mx::Shape;
using mx::Strides;
using Arrays = std::vector<array>;
using Axes = std::vector<int>;

mx::Dtype dtype_of(Type type);
Type type_of(mx::Dtype dtype);
inline Type type_of(const array& a) { return type_of(a.dtype()); }
std::string name_of(Type type);

// Refuses dimensions that MLX cannot hold.
Shape to_shape(std::span<const int64_t> dimensions);
inline int to_size(int64_t dimension) { return to_shape({&dimension, 1})[0]; }

// Refuses a count whose size in bytes could overflow.
int64_t element_count(const Shape& shape);

inline int rank_of(const array& a) { return static_cast<int>(a.ndim()); }

// first, first + 1, ..., last - 1.
Axes axis_range(int first, int last);

// One axis as several, of which one may be -1. MLX's unflatten would divide by zero if another is empty.
array split_axis(const array& x, int axis, Shape sizes);

// The elements [start, stop) of one axis.
array slice_axis(const array& x, int axis, int start, int stop);

// One position of an axis, without that axis.
inline array pick(const array& x, int axis, int at) { return mx::squeeze(slice_axis(x, axis, at, at + 1), axis); }

// Half-precision values as float32, and all others unchanged.
inline array widened(const array& a) { return is_half(type_of(a)) ? mx::astype(a, mx::float32) : a; }

// MLX's GPU back ends have no float64, and scatter no other type of that size.
inline bool needs_cpu(const array& node) {
  if (node.itemsize() == 8 && std::string_view(node.primitive().name()).starts_with("Scatter")) return true;
  const auto is_double = [](const array& a) { return a.dtype() == mx::float64; };
  return is_double(node) || std::ranges::any_of(node.inputs(), is_double);
}

// MLX hides the type information of most primitives, so they are told apart by name.
inline bool is(const array& node, std::string_view primitive) {
  return node.has_primitive() && node.primitive().name() == primitive;
}

// The parameters of a node whose primitive is known to be a P.
template <class P>
auto state_of(const array& node) {
  return static_cast<const P&>(node.primitive()).state();
}

}  // namespace ortmlx
