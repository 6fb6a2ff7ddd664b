// ONNX Runtime packs elements of under 8 bits into bytes, where we give each a byte of its own.
#pragma once

#include "core/host_value.h"
#include "ort/api.h"

namespace ortmlx::ort {

// ONNX Runtime numbers the types as ONNX does, but for three.
Type type_from(ONNXTensorElementDataType type);

inline bool is_packed(Type type) { return bits_of(type) < 8; }

// Borrows the value's memory unless it is packed.
HostTensor unpacked(Ort::ConstValue value, bool on_device = false);

// The bytes of `tensor` as ONNX Runtime stores `type`.
HostTensor packed(const HostTensor& tensor, Type type);

}  // namespace ortmlx::ort
