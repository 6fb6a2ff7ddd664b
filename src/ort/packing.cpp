#include "ort/packing.h"

#include <cstring>

namespace ortmlx::ort {

Type type_from(ONNXTensorElementDataType type) {
  constexpr int kFloat8E8M0 = 26;  // Newer than the headers that we build against.
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2) return Type::u2;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2) return Type::i2;
  return static_cast<int>(type) == kFloat8E8M0 ? Type::f8e8m0 : static_cast<Type>(type);
}

HostTensor unpacked(Ort::ConstValue value) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const auto type = type_from(info.GetElementType());
  const auto* bytes = static_cast<const uint8_t*>(value.GetTensorRawData());
  Shape shape = to_shape(info.GetShape());
  if (!is_packed(type)) return HostTensor::borrow(carrier_of(type), std::move(shape), bytes);
  HostTensor tensor = HostTensor::allocate(carrier_of(type), std::move(shape));
  const int bits = bits_of(type);
  const int sign = tensor.type == Type::i8 ? 1 << (bits - 1) : 0;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    const int field = bytes[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
    tensor.data<int8_t>()[i] = static_cast<int8_t>((field ^ sign) - sign);
  }
  return tensor;
}

void pack(const HostTensor& tensor, Type type, void* destination) {
  const int64_t count = tensor.count();
  if (count == 0 || destination == tensor.data()) return;
  if (!is_packed(type)) {
    std::memmove(destination, tensor.data(), tensor.size());
    return;
  }
  const int bits = bits_of(type);
  auto* bytes = static_cast<uint8_t*>(std::memset(destination, 0, ceil_div<int64_t>(count * bits, 8)));
  for (int64_t i = 0; i < count; ++i)
    bytes[i * bits / 8] |= (tensor.data<uint8_t>()[i] & ((1 << bits) - 1)) << (i * bits % 8);
}

}  // namespace ortmlx::ort
