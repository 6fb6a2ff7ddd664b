#include "core/mlx.h"

#include <array>
#include <limits>
#include <numeric>

namespace ortmlx {
namespace {

struct TypeEntry {
  Type type;
  mx::Dtype dtype;
};

constexpr std::array<TypeEntry, 13> kTypes{{
    {Type::f32, mx::float32},
    {Type::i64, mx::int64},
    {Type::f16, mx::float16},
    {Type::boolean, mx::bool_},
    {Type::i32, mx::int32},
    {Type::bf16, mx::bfloat16},
    {Type::f64, mx::float64},
    {Type::u8, mx::uint8},
    {Type::i8, mx::int8},
    {Type::u16, mx::uint16},
    {Type::i16, mx::int16},
    {Type::u32, mx::uint32},
    {Type::u64, mx::uint64},
}};

constexpr int64_t kMaxElements = int64_t{1} << 48;

}  // namespace

mx::Dtype dtype_of(Type type) {
  for (const auto& entry : kTypes) {
    if (entry.type == type) return entry.dtype;
  }
  reject("type ", name_of(type), " is not supported");
}

Type type_of(mx::Dtype dtype) {
  for (const auto& entry : kTypes) {
    if (entry.dtype == dtype) return entry.type;
  }
  reject("type ", dtype, " is not supported");
}

std::string name_of(Type type) {
  static constexpr std::array kNames{
      "undefined", "float",      "uint8",      "int8",         "uint16",         "int16",      "int32",
      "int64",     "string",     "bool",       "float16",      "double",         "uint32",     "uint64",
      "complex64", "complex128", "bfloat16",   "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz",
      "uint4",     "int4",       "float4e2m1", "float8e8m0",   "uint2",          "int2"};
  const auto number = static_cast<size_t>(type);
  return number < kNames.size() ? kNames[number] : text("number ", number);
}

Shape to_shape(std::span<const int64_t> dimensions) {
  Shape shape;
  for (const int64_t size : dimensions) {
    if (size < 0 || size > std::numeric_limits<int32_t>::max()) {
      reject("shape ", bracketed(dimensions), " has a dimension outside [0, 2147483647]");
    }
    shape.push_back(static_cast<int32_t>(size));
  }
  element_count(shape);
  return shape;
}

int64_t element_count(const Shape& shape) {
  if (std::ranges::contains(shape, 0)) return 0;
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count) || count > kMaxElements) {
      reject("shape ", bracketed(shape), " has more than 2^48 elements");
    }
  }
  return count;
}

array split_axis(const array& x, int axis, Shape sizes) {
  if (std::ranges::contains(sizes, -1) && std::ranges::contains(sizes, 0)) {
    reject("an axis of shape ", bracketed(x.shape()), " cannot be split into empty parts");
  }
  return mx::unflatten(x, axis, std::move(sizes));
}

Axes axis_range(int first, int last) {
  Axes axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

array slice_axis(const array& x, int axis, int start, int stop) {
  Shape first(x.ndim(), 0);
  Shape last = x.shape();
  first[axis] = start;
  last[axis] = stop;
  return mx::slice(x, first, last);
}

}  // namespace ortmlx
