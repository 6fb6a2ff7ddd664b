#include "ort/packing.h"

#include <cstring>
#include <numeric>

#include "runtime/devices.h"

namespace ortmlx::ort {

Type type_from(ONNXTensorElementDataType type) {
  constexpr int kFloat8E8M0 = 26;  // Newer than the headers that we build against.
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2) return Type::u2;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2) return Type::i2;
  return static_cast<int>(type) == kFloat8E8M0 ? Type::f8e8m0 : static_cast<Type>(type);
}

namespace {

// Two axes, since one may be too short for them all.
Shape packed_shape(int64_t count, int bits) {
  const auto size = ceil_div<int64_t>(count * bits, 8);
  const int64_t width = size > INT32_MAX ? std::gcd<int64_t>(size, 1 << 20) : 1;
  return to_shape(std::array{size / width, width});
}

}  // namespace

HostTensor unpacked(Ort::ConstValue value, bool on_device) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const auto type = type_from(info.GetElementType());
  Shape shape = to_shape(info.GetShape());
  if (!is_packed(type))
    return HostTensor::borrow(carrier_of(type), std::move(shape), value.GetTensorRawData(), on_device);

  HostTensor tensor = HostTensor::allocate(carrier_of(type), std::move(shape));
  const int bits = bits_of(type);
  const HostTensor bytes =
      on_host(HostTensor::borrow(Type::u8, packed_shape(tensor.count(), bits), value.GetTensorRawData(), on_device));
  const int sign = tensor.type == Type::i8 ? 1 << (bits - 1) : 0;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    const int field = bytes.data<uint8_t>()[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
    tensor.data<int8_t>()[i] = static_cast<int8_t>((field ^ sign) - sign);
  }
  return tensor;
}

HostTensor packed(const HostTensor& tensor, Type type) {
  if (!is_packed(type)) return tensor;
  const int bits = bits_of(type);
  HostTensor result = HostTensor::allocate(Type::u8, packed_shape(tensor.count(), bits));
  auto* bytes = static_cast<uint8_t*>(std::memset(result.data(), 0, result.size()));
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    bytes[i * bits / 8] |= (tensor.data<uint8_t>()[i] & ((1 << bits) - 1)) << (i * bits % 8);
  }
  return result;
}

}  // namespace ortmlx::ort
