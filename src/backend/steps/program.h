// A fused chain of elementwise operations as a short register program, which precompiled kernels
// interpret. The scalar meaning of every operation is written here once, for the CPU and the GPU.
#pragma once

#include <cmath>
#include <type_traits>

#include "backend/steps/loop.h"
#include "core/activation.h"
#include "core/type.h"

namespace ortmlx::steps {

// The type that registers hold. Narrower types are computed in one of these and rounded back.
ORTMLX_ANYWHERE constexpr Type domain_of(Type type) {
  switch (type) {
    case Type::f16:
    case Type::bf16:
    case Type::f32: return Type::f32;
    case Type::u32:
    case Type::i64: return Type::i64;
    case Type::f64:
    case Type::u64: return type;
    default: return Type::i32;
  }
}

// Each entry is the name of an MLX primitive and its value in terms of a and b, both of type T.
// clang-format off
#define ORTMLX_FLOAT_FUNCTIONS(X)                                                            \
  X(ArcCos, std::acos(a))     X(ArcCosh, std::acosh(a))   X(ArcSin, std::asin(a))            \
  X(ArcSinh, std::asinh(a))   X(ArcTan, std::atan(a))                                        \
  X(ArcTanh, std::atanh(a))   X(Ceil, std::ceil(a))       X(Cos, std::cos(a))                \
  X(Cosh, std::cosh(a))       X(Divide, a / b)            X(Erf, std::erf(a))                \
  X(Exp, std::exp(a))         X(Expm1, std::expm1(a))     X(Floor, std::floor(a))            \
  X(Log, std::log(a))         X(Log1p, std::log1p(a))     X(Round, std::rint(a))             \
  X(Rsqrt, 1 / std::sqrt(a))  X(Sigmoid, sigmoid(a))      X(Sin, std::sin(a))                \
  X(Sinh, std::sinh(a))       X(Sqrt, std::sqrt(a))       X(Tan, std::tan(a))                \
  X(Tanh, std::tanh(a))
#define ORTMLX_NUMBER_FUNCTIONS(X)                                                           \
  X(Abs, magnitude(a))                          X(Add, wrapping(a) + wrapping(b))            \
  X(Maximum, a > b || a != a ? a : b)           X(Minimum, a < b || a != a ? a : b)          \
  X(Multiply, wrapping(a) * wrapping(b))        X(Negative, -wrapping(a))                    \
  X(Power, power(a, b))                         X(Remainder, floor_remainder(a, b))          \
  X(Sign, (a > 0) - is_negative(a))             X(Square, wrapping(a) * wrapping(a))         \
  X(Subtract, wrapping(a) - wrapping(b))
#define ORTMLX_INTEGER_FUNCTIONS(X)                                                          \
  X(BitwiseAnd, a & b)        X(BitwiseInvert, ~a)        X(BitwiseOr, a | b)                \
  X(BitwiseXor, a ^ b)        X(FloorDivide, floor_quotient(a, b))                           \
  X(LeftShift, wrapping(a) << (b & (8 * sizeof(T) - 1)))                                     \
  X(RightShift, a >> (b & (8 * sizeof(T) - 1)))                                              \
  X(LogicalAnd, a & b)        X(LogicalNot, a ^ 1)        X(LogicalOr, a | b)
#define ORTMLX_COMPARISONS(X)                                                                \
  X(Equal, a == b)            X(Greater, a > b)           X(GreaterEqual, a >= b)            \
  X(Less, a < b)              X(LessEqual, a <= b)        X(NotEqual, a != b)
#define ORTMLX_ALL_FUNCTIONS(X)                                                              \
  ORTMLX_FLOAT_FUNCTIONS(X) ORTMLX_NUMBER_FUNCTIONS(X) ORTMLX_INTEGER_FUNCTIONS(X) ORTMLX_COMPARISONS(X)

enum class Opcode : uint8_t {
  load,           // Operand number `immediate`, stored as `type`.
  constant,       // The bits of `immediate`.
  convert,        // From the domain `type`.
  narrow,         // Rounds or wraps to `type`.
  select,         // a ? b : c.
  activate,       // The Activation numbered `immediate`.
  check_index,    // The upper half of `immediate` numbers the check; the lower is the size of the axis.
  check_position, // The same, but it may not count from the end.
  check_nonzero,  // The upper half of `immediate` numbers the check.
#define ORTMLX_ENUMERATOR(name, value) name,
  ORTMLX_ALL_FUNCTIONS(ORTMLX_ENUMERATOR)
#undef ORTMLX_ENUMERATOR
};
// clang-format on

constexpr bool is_check(Opcode opcode) { return opcode >= Opcode::check_index && opcode <= Opcode::check_nonzero; }

struct Instruction {
  Opcode opcode;
  Type domain;  // Of the result, except that a comparison gives 0 or 1 in i32.
  Type type;
  uint8_t result, a, b, c;  // Registers. The result never shares one with an argument.
  uint64_t immediate;
};

// The last instruction's result is stored to operand 0.
struct Program {
  static constexpr int kMaxInstructions = 48;
  static constexpr int kMaxRegisters = 24;

  int length;
  int registers;
  Type stored_type;
  Instruction instructions[kMaxInstructions];
};

// Where a failed check is reported. Any one failure of a run may win.
struct alignas(16) Fault {
  int64_t check = -1;
  int64_t value = 0;
};

// Signed overflow is undefined, so integer arithmetic is done unsigned.
template <class T>
ORTMLX_ANYWHERE auto wrapping(T x) {
  if constexpr (std::is_integral_v<T>) return static_cast<std::make_unsigned_t<T>>(x);
  else return x;
}

template <class T>
ORTMLX_ANYWHERE bool is_negative(T x) {
  if constexpr (std::is_unsigned_v<T>) return false;
  else return x < 0;
}

template <class T>
ORTMLX_ANYWHERE T magnitude(T x) {
  if constexpr (std::is_integral_v<T>) return static_cast<T>(is_negative(x) ? -wrapping(x) : wrapping(x));
  else return std::fabs(x);
}

template <class T>
ORTMLX_ANYWHERE bool would_trap(T divisor) {
  return divisor == 0 || (is_negative(divisor) && divisor == static_cast<T>(-1));
}

template <class T>
ORTMLX_ANYWHERE T floor_remainder(T a, T b) {
  T rest{};
  if constexpr (std::is_integral_v<T>) rest = would_trap(b) ? 0 : a % b;
  else rest = std::fmod(a, b);
  return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
}

template <class T>
ORTMLX_ANYWHERE T floor_quotient(T a, T b) {
  if (would_trap(b)) return static_cast<T>(wrapping(a) * wrapping(b));
  return a / b - (a % b != 0 && is_negative(a) != is_negative(b) ? 1 : 0);
}

template <class T>
ORTMLX_ANYWHERE T power(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    auto result = wrapping(static_cast<T>(is_negative(exponent) ? 0 : 1));
    for (auto square = wrapping(base); exponent > 0; exponent /= 2, square *= square) {
      if (exponent % 2 == 1) result *= square;
    }
    return static_cast<T>(result);
  } else {
    return std::pow(base, exponent);
  }
}

template <class T>
ORTMLX_ANYWHERE T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// Both comparisons let a NaN through.
template <class T>
ORTMLX_ANYWHERE T clamped(T x, T top) {
  return x < 0 ? 0 : (x > top ? top : x);
}

template <class T>
ORTMLX_ANYWHERE T activated(T x, Activation kind) {
  switch (kind) {
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::relu6: return clamped(x, T{6});
    case Activation::gelu: return x * T{0.5} * (1 + std::erf(x * static_cast<T>(0.7071067811865476)));
    case Activation::gelu_tanh:
      return x * sigmoid(static_cast<T>(1.5957691216057308) * (x + static_cast<T>(0.044715) * x * x * x));
    case Activation::silu: return x * sigmoid(x);
    case Activation::hard_swish: return x * clamped(x * static_cast<T>(1.0 / 6) + T{0.5}, T{1});
    default: return x;
  }
}

// For fast GELUs: log2 of the chance that a standard normal variable exceeds t, as a polynomial from the
// constant term up. It gives that chance to 2e-7 for t from 0 to where it vanishes.
#define ORTMLX_NORMAL_TAIL_FIT                                                                                   \
  -0.999999739F, -1.15111764F, -0.45910841F, -0.0527955122F, 0.00749211599F, -0.000459902882F, -5.58206893e-05F, \
      1.29019349e-05F, -7.25185656e-07F
constexpr float kNormalTailVanishes = 6.5F;

// The value that a check instruction passes on.
template <class T>
ORTMLX_ANYWHERE T checked(const Instruction& instruction, T x, Fault& fault) {
  const auto value = static_cast<int64_t>(x);
  const auto size = static_cast<int64_t>(instruction.immediate & 0xFFFFFFFFU);
  const bool is_index = instruction.opcode != Opcode::check_nonzero;
  const int64_t least = instruction.opcode == Opcode::check_index ? -size : 0;
  if (is_index ? value >= least && value < size : value != 0) return x;
  fault = {static_cast<int64_t>(instruction.immediate >> 32U), value};
  return is_index ? 0 : 1;
}

// Calls `use` with a function object of two Ts that computes `opcode`, if T has such a function.
template <class T, class Use>
ORTMLX_ANYWHERE void with_function(Opcode opcode, Use use) {
#define ORTMLX_CASE(Result, name, value) \
  case Opcode::name: return use([](T a, [[maybe_unused]] T b) { return static_cast<Result>(value); });
#define ORTMLX_FUNCTION(name, value) ORTMLX_CASE(T, name, value)
#define ORTMLX_COMPARISON(name, value) ORTMLX_CASE(int32_t, name, value)
  switch (opcode) {
    ORTMLX_NUMBER_FUNCTIONS(ORTMLX_FUNCTION)
    ORTMLX_COMPARISONS(ORTMLX_COMPARISON)
    default: break;
  }
  if constexpr (std::is_integral_v<T>) {
    switch (opcode) {
      ORTMLX_INTEGER_FUNCTIONS(ORTMLX_FUNCTION)
      default: break;
    }
  } else {
    switch (opcode) {
      ORTMLX_FLOAT_FUNCTIONS(ORTMLX_FUNCTION)
      default: break;
    }
  }
#undef ORTMLX_CASE
#undef ORTMLX_FUNCTION
#undef ORTMLX_COMPARISON
}

// The same for Add, Multiply, Maximum and Minimum alone, which compiles far sooner.
template <class T, class Use>
ORTMLX_ANYWHERE void with_combiner(Opcode opcode, Use use) {
  const auto known = [&]<Opcode kOpcode>(std::integral_constant<Opcode, kOpcode>) {
    use([](T a, T b) {
      with_function<T>(kOpcode, [&](auto function) { a = static_cast<T>(function(a, b)); });
      return a;
    });
  };
  if (opcode == Opcode::Add) known(std::integral_constant<Opcode, Opcode::Add>());
  else if (opcode == Opcode::Multiply) known(std::integral_constant<Opcode, Opcode::Multiply>());
  else if (opcode == Opcode::Maximum) known(std::integral_constant<Opcode, Opcode::Maximum>());
  else known(std::integral_constant<Opcode, Opcode::Minimum>());
}

// Calls `use` with a value of the C++ type of a domain.
template <class Use>
ORTMLX_ANYWHERE auto with_domain(Type domain, Use use) {
  switch (domain) {
    case Type::f32: return use(float{});
    case Type::f64: return use(double{});
    case Type::i64: return use(int64_t{});
    case Type::u64: return use(uint64_t{});
    default: return use(int32_t{});
  }
}

}  // namespace ortmlx::steps
