// Values in host memory: what passes between the caller, plans and host steps.
#pragma once

#include <variant>

#include "core/bytes.h"
#include "core/weight.h"

namespace ortmlx {

// Row-major, and never written to once it has been passed on. Copies share the memory.
struct HostTensor {
  Type type = Type::none;
  Shape shape;
  Bytes bytes;
  bool on_device = false;  // Only the inputs and outputs of a partition can be, and no host step sees them so.

  static HostTensor allocate(Type type, Shape shape);

  // Memory that someone else keeps alive.
  static HostTensor borrow(Type type, Shape shape, const void* data, bool on_device = false) {
    return {type, std::move(shape), Bytes(Bytes(), static_cast<std::byte*>(const_cast<void*>(data))), on_device};
  }

  // Converts `values` to the type.
  template <class Values>
  static HostTensor of(Type type, Shape shape, const Values& values) {
    HostTensor tensor = allocate(type, std::move(shape));
    with_host_type(type, [&]<class T>(T) {
      std::ranges::transform(values, tensor.data<T>(), [](auto value) { return static_cast<T>(value); });
    });
    return tensor;
  }

  bool is_borrowed() const { return bytes.use_count() == 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t count() const { return element_count(shape); }
  size_t size() const { return count() * size_of(type); }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(bytes.get());
  }

  template <class To>
  std::vector<To> as() const {
    return with_host_type(type, [&]<class T>(T) { return std::vector<To>(data<T>(), data<T>() + count()); });
  }

  template <class To>
  To only() const {
    if (count() != 1) reject("a tensor of shape ", bracketed(shape), " is not a single value");
    return with_host_type(type, [&]<class T>(T) { return static_cast<To>(*data<T>()); });
  }

  // The positions [start, start + length) of an axis.
  HostTensor slice(int axis, int start, int length) const;

  // The listed positions of an axis.
  HostTensor take(int axis, std::span<const int64_t> positions) const;

  HostTensor with_axis(int axis) const;
  HostTensor without_axis(int axis) const;
};

// Of at least one tensor, all alike but for `axis`.
HostTensor concatenate(std::span<const HostTensor> parts, int axis);

using Sequence = std::vector<HostTensor>;

// Nothing stands for an omitted input and for an empty optional. A full optional is its element.
using HostValue = std::variant<std::monostate, HostTensor, std::shared_ptr<const Sequence>>;
using HostValues = std::vector<HostValue>;

const HostTensor& as_tensor(const HostValue& value);
const Sequence& as_sequence(const HostValue& value);

}  // namespace ortmlx
