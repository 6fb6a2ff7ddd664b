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
  // The narrow types, which no kernel sees.
  f8e4m3fn = 17,
  f8e4m3fnuz = 18,
  f8e5m2 = 19,
  f8e5m2fnuz = 20,
  u4 = 21,
  i4 = 22,
  f4e2m1 = 23,
  f8e8m0 = 24,
  u2 = 25,
  i2 = 26,
};

constexpr bool is_narrow(Type type) { return type >= Type::f8e4m3fn && type <= Type::i2; }

// Within a graph a narrow element has a byte of its own, which holds an integer's value or a float's bits.
constexpr Type carrier_of(Type type) {
  if (type == Type::i4 || type == Type::i2) return Type::i8;
  return is_narrow(type) ? Type::u8 : type;
}

// Of a narrow type.
constexpr int bits_of(Type type) {
  if (type == Type::u2 || type == Type::i2) return 2;
  return type == Type::u4 || type == Type::i4 || type == Type::f4e2m1 ? 4 : 8;
}

// Zero for the narrow types, and for those that have no name above.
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
