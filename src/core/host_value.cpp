#include "core/host_value.h"

#include <cstring>

namespace ortmlx {
namespace {

int64_t count_before(const HostTensor& tensor, int axis) {
  return element_count({tensor.shape.begin(), tensor.shape.begin() + axis});
}

size_t bytes_after(const HostTensor& tensor, int axis) {
  return element_count({tensor.shape.begin() + axis + 1, tensor.shape.end()}) * size_of(tensor.type);
}

Shape resized(Shape shape, int axis, int64_t length) {
  shape[axis] = to_size(length);
  return shape;
}

}  // namespace

HostTensor HostTensor::allocate(Type type, Shape shape) {
  Bytes bytes = allocate_bytes(element_count(shape) * size_of(type));
  return {type, std::move(shape), std::move(bytes)};
}

HostTensor HostTensor::slice(int axis, int start, int length) const {
  const int64_t rows = count_before(*this, axis);
  const size_t step = bytes_after(*this, axis);
  if (rows == 1) return {type, resized(shape, axis, length), Bytes(bytes, data() + start * step)};
  HostTensor result = allocate(type, resized(shape, axis, length));
  for (int64_t row = 0; row < rows && length * step > 0; ++row) {
    std::memcpy(result.data() + row * length * step, data() + (row * shape[axis] + start) * step, length * step);
  }
  return result;
}

HostTensor HostTensor::take(int axis, std::span<const int64_t> positions) const {
  HostTensor result = allocate(type, resized(shape, axis, std::ssize(positions)));
  const size_t step = bytes_after(*this, axis);
  std::byte* to = result.data();
  for (int64_t row = 0, rows = step == 0 ? 0 : count_before(*this, axis); row < rows; ++row) {
    for (const int64_t position : positions) {
      std::memcpy(to, data() + (row * shape[axis] + position) * step, step);
      to += step;
    }
  }
  return result;
}

HostTensor HostTensor::with_axis(int axis) const {
  HostTensor result = *this;
  result.shape.insert(result.shape.begin() + axis, 1);
  return result;
}

HostTensor HostTensor::without_axis(int axis) const {
  HostTensor result = *this;
  result.shape.erase(result.shape.begin() + axis);
  return result;
}

HostTensor concatenate(std::span<const HostTensor> parts, int axis) {
  const HostTensor& first = parts.front();
  int64_t length = 0;
  for (const HostTensor& part : parts) {
    if (part.type != first.type || part.rank() != first.rank() ||
        resized(part.shape, axis, 0) != resized(first.shape, axis, 0)) {
      reject("shapes ", bracketed(first.shape), " and ", bracketed(part.shape), " cannot be joined along axis ", axis);
    }
    length += part.shape[axis];
  }
  HostTensor result = HostTensor::allocate(first.type, resized(first.shape, axis, length));
  const size_t step = bytes_after(first, axis);
  std::byte* to = result.data();
  for (int64_t row = 0, rows = count_before(first, axis); row < rows; ++row) {
    for (const HostTensor& part : parts) {
      const size_t size = part.shape[axis] * step;
      to = std::copy_n(part.data() + row * size, size, to);
    }
  }
  return result;
}

const HostTensor& as_tensor(const HostValue& value) {
  if (const auto* tensor = std::get_if<HostTensor>(&value)) return *tensor;
  reject("a tensor is missing");
}

const Sequence& as_sequence(const HostValue& value) {
  if (const auto* sequence = std::get_if<std::shared_ptr<const Sequence>>(&value)) return **sequence;
  reject("a sequence is missing");
}

}  // namespace ortmlx
