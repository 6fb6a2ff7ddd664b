// Operators that pick elements by their values. All but TopK give results whose size depends on the data.
#include <numeric>

#include "fused/ranking.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

using Integers = std::vector<int64_t>;

HostTensor vector_of(const Integers& values) {
  return HostTensor::of(Type::i64, {to_size(std::ssize(values))}, values);
}

HostTensor flattened(const HostTensor& x) { return {x.type, {to_size(x.count())}, x.bytes}; }

Integers nonzero_positions(const HostTensor& x) {
  Integers found;
  with_host_type(x.type, [&]<class T>(T) {
    const std::span values(x.data<T>(), x.count());
    // Every position is written and only some are kept, since a branch on the data would be mispredicted.
    found.resize(std::ranges::count_if(values, [](T value) { return value != T(0); }) + 1);
    size_t count = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      found[count] = static_cast<int64_t>(i);
      count += values[i] != T(0) ? 1 : 0;
    }
    found.pop_back();
  });
  return found;
}

HostValues nonzero(const HostCall& in) {
  const HostTensor& x = in[0];
  Integers flat = nonzero_positions(x);
  const HostTensor result = HostTensor::allocate(Type::i64, {x.rank(), to_size(std::ssize(flat))});
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    int64_t* to = result.data<int64_t>() + axis * flat.size();
    for (int64_t& rest : flat) {
      *to++ = axis == 0 ? rest : rest % x.shape[axis];
      if (axis > 0) rest /= x.shape[axis];
    }
  }
  return {result};
}

HostStep compress(const Node& node) {
  return [given = node.find<int64_t>("axis")](const HostCall& in) -> HostValues {
    const HostTensor x = given ? in[0] : flattened(in[0]);
    const int axis = to_axis(given.value_or(0), x.rank());
    Integers kept = nonzero_positions(in[1]);
    std::erase_if(kept, [&](int64_t position) { return position >= x.shape[axis]; });
    return {x.take(axis, kept)};
  };
}

// Orders the slices of x along an axis by their elements, with NaN last.
std::function<bool(int64_t, int64_t)> slice_order(const HostTensor& x, int axis) {
  const int64_t rows = element_count({x.shape.begin(), x.shape.begin() + axis});
  const int64_t inner = element_count({x.shape.begin() + axis + 1, x.shape.end()});
  return with_host_type(x.type, [&]<class T>(T) -> std::function<bool(int64_t, int64_t)> {
    return [=, data = x.data<T>(), length = x.shape[axis]](int64_t a, int64_t b) {
      const auto less = [](T p, T q) { return p < q || (p == p && q != q); };  // NOLINT(misc-redundant-expression)
      for (int64_t row = 0; row < rows; ++row) {
        const T* left = data + (row * length + a) * inner;
        const T* right = data + (row * length + b) * inner;
        for (int64_t i = 0; i < inner; ++i) {
          if (less(left[i], right[i])) return true;
          if (less(right[i], left[i])) return false;
        }
      }
      return false;
    };
  });
}

HostStep unique(const Node& node) {
  return [given = node.find<int64_t>("axis"), sorted = node.flag("sorted", true)](const HostCall& in) -> HostValues {
    const HostTensor x = given ? in[0] : flattened(in[0]);
    const int axis = to_axis(given.value_or(0), x.rank());
    const auto less = slice_order(x, axis);
    Integers order(x.shape[axis]);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, less);

    Integers firsts;
    Integers inverse(order.size());  // Holds each slice's first occurrence until those are numbered.
    for (const int64_t position : order) {
      if (firsts.empty() || less(firsts.back(), position)) firsts.push_back(position);
      inverse[position] = firsts.back();
    }
    if (!sorted) std::ranges::sort(firsts);
    Integers numbers(order.size());
    for (size_t i = 0; i < firsts.size(); ++i) numbers[firsts[i]] = static_cast<int64_t>(i);
    Integers counts(firsts.size());
    for (int64_t& entry : inverse) {
      entry = numbers[entry];
      ++counts[entry];
    }
    return {x.take(axis, firsts), vector_of(firsts), vector_of(inverse), vector_of(counts)};
  };
}

Lowering top_k(const Node& node) {
  return [given = node.integer("axis", -1), largest = node.flag("largest", true),
          listed = node.integer("k", 0)](const Inputs& in) {
    const array& x = in[0];
    const int axis = to_axis(given, x);
    const int size = x.shape(axis);
    const int64_t k = in.has(1) ? in.integer(1) : listed;
    if (k < 0 || k > size) reject("k is ", k, ", but the axis has ", size, " elements");
    const array kept = slice_axis(x, axis, 0, static_cast<int>(k));
    if (kept.size() == 0) return Arrays{kept, filled(kept.shape(), 0, mx::int64)};
    const array chosen =
        mx::moveaxis(fused::top_positions(mx::moveaxis(x, axis, -1), static_cast<int>(k), largest), -1, axis);
    return Arrays{mx::take_along_axis(x, chosen, axis), chosen};
  };
}

}  // namespace

void declare_selections(Registry& op) {
  op("NonZero").host_step(nonzero);
  op("Compress").on_host(compress);
  op("Unique").on_host(unique);
  op("TopK").host_inputs({1}).build(top_k);
}

}  // namespace ortmlx::ops
