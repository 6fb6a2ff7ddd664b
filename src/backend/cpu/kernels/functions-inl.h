// The instructions of an elementwise program as functions over blocks. Included once for each
// instruction set.
#if defined(ORTMLX_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTMLX_FUNCTIONS_INL_H
#undef ORTMLX_FUNCTIONS_INL_H
#else
#define ORTMLX_FUNCTIONS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {

// The result may be exactly where an argument of the same element size is.
struct Call {
  void* result;
  const void *a, *b, *c;
  int count;
  const Instruction* instruction;
  Fault* fault;
};
using BlockFunction = void (*)(const Call&);

// Left to the compiler to vectorise.
template <class T, class Function>
void scalar_loop(const Call& call) {
  auto* result = static_cast<decltype(Function{}(T{}, T{}))*>(call.result);
  const auto* a = static_cast<const T*>(call.a);
  const auto* b = static_cast<const T*>(call.b);
  const int count = call.count;
  ORTMLX_INDEPENDENT
  for (int i = 0; i < count; ++i) result[i] = Function{}(a[i], b[i]);
}

template <Floats (*kFunction)(Floats)>
void vector_loop(const Call& call) {
  map(static_cast<float*>(call.result), static_cast<const float*>(call.a), call.count,
      [](Floats x) ORTMLX_INLINED { return kFunction(x); });
}

// Uses the vector function where it is accurate, and the scalar one on the rare vectors that go beyond.
template <Floats (*kVector)(Floats), float (*kScalar)(float), bool (*kAccurate)(Floats)>
void guarded_loop(const Call& call) {
  auto* result = static_cast<float*>(call.result);
  const auto* a = static_cast<const float*>(call.a);
  for_each_vector(call.count, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    const Floats x = hn::LoadNOr(splat(1), kFloats, a + i, n);
    if (kAccurate(x)) return store(kFloats, kVector(x), result + i, n);
    for (int64_t j = i; j < i + n; ++j) result[j] = kScalar(a[j]);
  });
}

HWY_INLINE bool is_moderate(Floats x) { return hn::AllTrue(kFloats, hn::Abs(x) < splat(10000)); }
HWY_INLINE bool is_positive(Floats x) { return hn::AllTrue(kFloats, hn::And(x > splat(1e-37F), x < splat(1e37F))); }
HWY_INLINE bool is_above_minus_one(Floats x) { return is_positive(x + splat(1)); }
HWY_INLINE Floats log(Floats x) { return hn::Log(kFloats, x); }
HWY_INLINE Floats log1p(Floats x) { return hn::Log1p(kFloats, x); }
HWY_INLINE Floats sin(Floats x) { return hn::Sin(kFloats, x); }
HWY_INLINE Floats cos(Floats x) { return hn::Cos(kFloats, x); }
HWY_INLINE Floats floor(Floats x) { return hn::Floor(x); }
HWY_INLINE Floats round(Floats x) { return hn::Round(x); }
HWY_INLINE Floats ceil(Floats x) { return hn::Ceil(x); }

// Near zero, exp(x) - 1 would cancel.
HWY_INLINE Floats expm1(Floats x) {
  const Floats series = x * polynomial(x, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
  return hn::IfThenElse(hn::Abs(x) < splat(0.3F), series, exp(x) - splat(1));
}

// A minimax fit up to 9, where float32 reaches 1.
HWY_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats ratio = x * polynomial(square, 1.0F, 0.133839803F, 0.00349899616F, 2.06612641e-05F, 1.34198244e-08F) /
                       polynomial(square, 1.0F, 0.467173018F, 0.0258902067F, 0.000329103852F, 7.80473031e-07F);
  return hn::CopySignToAbs(hn::IfThenElse(square > splat(81), splat(1), at_most(hn::Abs(ratio), 1)), x);
}

inline BlockFunction vector_function(Opcode opcode) {
  switch (opcode) {
    case Opcode::Exp: return vector_loop<exp>;
    case Opcode::Expm1: return vector_loop<expm1>;
    case Opcode::Erf: return vector_loop<erf>;
    case Opcode::Sigmoid: return vector_loop<sigmoid>;
    case Opcode::Tanh: return vector_loop<tanh>;
    case Opcode::Floor: return vector_loop<floor>;
    case Opcode::Round: return vector_loop<round>;
    case Opcode::Ceil: return vector_loop<ceil>;
    case Opcode::Log: return guarded_loop<log, ::logf, is_positive>;
    case Opcode::Log1p: return guarded_loop<log1p, ::log1pf, is_above_minus_one>;
    case Opcode::Sin: return guarded_loop<sin, ::sinf, is_moderate>;
    case Opcode::Cos: return guarded_loop<cos, ::cosf, is_moderate>;
    default: return nullptr;
  }
}

template <class T>
void select_loop(const Call& call) {
  auto* result = static_cast<T*>(call.result);
  const auto* condition = static_cast<const int32_t*>(call.a);
  const auto* b = static_cast<const T*>(call.b);
  const auto* c = static_cast<const T*>(call.c);
  const int count = call.count;
  ORTMLX_INDEPENDENT
  for (int i = 0; i < count; ++i) {
    const T yes = b[i];
    const T no = c[i];
    result[i] = condition[i] != 0 ? yes : no;
  }
}

template <class T>
void activate_loop(const Call& call) {
  const auto kind = static_cast<Activation>(call.instruction->immediate);
  auto* result = static_cast<T*>(call.result);
  const auto* a = static_cast<const T*>(call.a);
  if constexpr (std::is_same_v<T, float>) {
    activate(result, a, call.count, kind);
  } else {
    for (int i = 0; i < call.count; ++i) result[i] = activated(a[i], kind);
  }
}

template <class T>
void check_loop(const Call& call) {
  Fault found;
  for (int i = 0; i < call.count; ++i) {
    static_cast<T*>(call.result)[i] = checked(*call.instruction, static_cast<const T*>(call.a)[i], found);
  }
  if (found.check >= 0) report(found, *call.fault);
}

// Converts From to Through, and that to To.
template <class From, class Through, class To = Through>
struct Cast {
  HWY_INLINE To operator()(From a, From) const { return static_cast<To>(static_cast<Through>(a)); }
};

template <class Half>
void widen_loop(const Call& call) {
  widen(static_cast<float*>(call.result), static_cast<const Half*>(call.a), call.count);
}

template <class Half, class To>
void round_loop(const Call& call) {
  const hn::Rebind<Half, decltype(kFloats)> halves;
  auto* result = static_cast<To*>(call.result);
  const auto* a = static_cast<const float*>(call.a);
  for_each_vector(call.count, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    const auto rounded = hn::DemoteTo(halves, load(kFloats, a + i, n));
    if constexpr (std::is_same_v<To, float>) store(kFloats, hn::PromoteTo(kFloats, rounded), result + i, n);
    else store(halves, rounded, result + i, n);
  });
}

// The conversions between a type that is narrower than its domain and that domain.
struct Conversions {
  BlockFunction to_domain = nullptr, from_domain = nullptr, round = nullptr;

  template <class Stored, class Domain, class Rounded = Stored>
  static Conversions of_integer() {
    return {scalar_loop<Stored, Cast<Stored, Domain>>, scalar_loop<Domain, Cast<Domain, Stored>>,
            scalar_loop<Domain, Cast<Domain, Rounded, Domain>>};
  }

  template <class Half>
  static Conversions of_half() {
    return {widen_loop<Half>, round_loop<Half, Half>, round_loop<Half, float>};
  }

  static Conversions of(Type type) {
    switch (type) {
      case Type::boolean: return of_integer<uint8_t, int32_t, bool>();
      case Type::u8: return of_integer<uint8_t, int32_t>();
      case Type::i8: return of_integer<int8_t, int32_t>();
      case Type::u16: return of_integer<uint16_t, int32_t>();
      case Type::i16: return of_integer<int16_t, int32_t>();
      case Type::u32: return of_integer<uint32_t, int64_t>();
      case Type::f16: return of_half<hwy::float16_t>();
      case Type::bf16: return of_half<hwy::bfloat16_t>();
      default: return {};
    }
  }
};

// For any instruction but a load or a constant.
inline BlockFunction block_function(const Instruction& instruction) {
  const Opcode opcode = instruction.opcode;
  if (opcode == Opcode::narrow) return Conversions::of(instruction.type).round;
  return with_domain(instruction.domain, [&]<class T>(T) -> BlockFunction {
    if (opcode == Opcode::select) return select_loop<hwy::MakeUnsigned<T>>;
    if (opcode == Opcode::convert) {
      return with_domain(instruction.type,
                         []<class From>(From) -> BlockFunction { return scalar_loop<From, Cast<From, T>>; });
    }
    if constexpr (std::is_integral_v<T>) {
      if (is_check(opcode)) return check_loop<T>;
    } else {
      if (opcode == Opcode::activate) return activate_loop<T>;
    }
    BlockFunction function = std::is_same_v<T, float> ? vector_function(opcode) : nullptr;
    if (function == nullptr)
      with_function<T>(opcode, [&]<class Function>(Function) { function = scalar_loop<T, Function>; });
    return function;
  });
}

}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
