// Element types, numbered as ONNX numbers them. Free of MLX so that kernels can include it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ortmlx {

enum class Type : uint8_t {
  none = 0,
  f32 = 1,
  u8 = 2,
  i8 = 3,
  u16 = 4,
  i16 = 5,
  i32 = 6,
  i64 = 7,
  boolean = 9,
  f16 = 10,
  f64 = 11,
  u32 = 12,
  u64 = 13,
  bf16 = 16,
};

// Zero for the ONNX types that have no name above.
constexpr size_t size_of(Type type) {
  switch (type) {
    case Type::boolean:
    case Type::u8:
    case Type::i8: return 1;
    case Type::u16:
    case Type::i16:
    case Type::f16:
    case Type::bf16: return 2;
    case Type::u32:
    case Type::i32:
    case Type::f32: return 4;
    case Type::u64:
    case Type::i64:
    case Type::f64: return 8;
    default: return 0;
  }
}

constexpr bool is_half(Type type) { return type == Type::f16 || type == Type::bf16; }

// True for the types whose arithmetic is done in float32.
constexpr bool is_single_or_half(Type type) { return type == Type::f32 || is_half(type); }

constexpr bool is_float(Type type) { return type == Type::f64 || is_single_or_half(type); }

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace ortmlx
