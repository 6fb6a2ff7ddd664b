// Vector functions of float32 that the kernels share. Included once for each instruction set.
#if defined(ORTMLX_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTMLX_VECTOR_INL_H
#undef ORTMLX_VECTOR_INL_H
#else
#define ORTMLX_VECTOR_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using namespace steps;

using Floats = hn::Vec<hn::ScalableTag<float>>;
constexpr hn::ScalableTag<float> kFloats;
constexpr int kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

// Up to one vector of elements; the missing lanes are zero.
template <class D>
HWY_INLINE hn::Vec<D> load(D d, const hn::TFromD<D>* from, int64_t count) {
  return count >= static_cast<int64_t>(hn::Lanes(d)) ? hn::LoadU(d, from) : hn::LoadN(d, from, count);
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> value, hn::TFromD<D>* to, int64_t count) {
  count >= static_cast<int64_t>(hn::Lanes(d)) ? hn::StoreU(value, d, to) : hn::StoreN(value, d, to, count);
}

template <class T>
HWY_INLINE Floats load_floats(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, float>) return load(kFloats, from, count);
  else return hn::PromoteTo(kFloats, load(hn::Rebind<T, decltype(kFloats)>(), from, count));
}

// Calls body(index, count) for each vector of a row. The count is a constant for all but the last.
template <int kStep = kLanes, class Body>
HWY_INLINE void for_each_vector(int64_t length, const Body& body) {
  int64_t i = 0;
  for (; i + kStep <= length; i += kStep) body(i, kStep);
  if (i < length) body(i, length - i);
}

#define ORTMLX_INLINED HWY_ATTR __attribute__((always_inline))

template <class Function>
HWY_INLINE void map(float* to, const float* from, int64_t length, const Function& function) {
  for_each_vector(length, [&](int64_t i, int64_t n)
                              ORTMLX_INLINED { store(kFloats, function(load(kFloats, from + i, n)), to + i, n); });
}

// The last vector overlaps the one before it, which is quicker than a partial one.
template <class T>
HWY_INLINE void copy_row(T* to, const T* from, int64_t length) {
  const hn::ScalableTag<T> tag;
  constexpr int64_t kStep = hn::MaxLanes(tag);
  if (length < kStep) return hn::StoreN(hn::LoadN(tag, from, length), tag, to, length);
  for (int64_t i = 0; i + kStep < length; i += kStep) hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
  hn::StoreU(hn::LoadU(tag, from + length - kStep), tag, to + length - kStep);
}

// Coefficients from the constant term up.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(first);
  else return hn::MulAdd(polynomial(x, rest...), x, splat(first));
}

// Unlike Min and Max, these keep a NaN on every instruction set. Given one, those of x86 return their second operand.
#if HWY_ARCH_X86
HWY_INLINE Floats at_least(Floats x, float low) { return hn::Max(splat(low), x); }
HWY_INLINE Floats at_most(Floats x, float high) { return hn::Min(splat(high), x); }
HWY_INLINE Floats greater_or_nan(Floats a, Floats b) {
  return hn::Or(hn::Max(a, b), hn::VecFromMask(kFloats, hn::IsNaN(a)));
}
#else
HWY_INLINE Floats at_least(Floats x, float low) { return hn::IfThenElse(x < splat(low), splat(low), x); }
HWY_INLINE Floats at_most(Floats x, float high) { return hn::IfThenElse(x > splat(high), splat(high), x); }
HWY_INLINE Floats greater_or_nan(Floats a, Floats b) { return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b); }
#endif

// 2^(whole + fraction), for whole in [-126, 130], or up to 127 unless kMayOverflow, and |fraction| <= 0.5. A minimax
// fit, to 2e-9.
template <bool kMayOverflow = false>
HWY_INLINE Floats exp2_parts(Floats whole, Floats fraction) {
  const Floats mantissa = polynomial(fraction, 1.0F, 0.693147206F, 0.240226469F, 0.0555032878F, 0.00961848896F,
                                     0.00133999314F, 0.000153458118F);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return Floats{_mm512_scalef_ps(mantissa.raw, whole.raw)};
#else
  const hn::RebindToSigned<decltype(kFloats)> integers;
  const auto exponent = hn::ConvertInRangeTo(integers, whole);
  const auto half = hn::ShiftRight<1>(exponent);
  const auto two_to = [&](auto n) ORTMLX_INLINED {
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(n + hn::Set(integers, 127)));
  };
  if (!kMayOverflow) return mantissa * two_to(exponent);
  // In two steps, since 2^whole alone may be out of range.
  return mantissa * two_to(half) * two_to(exponent - half);
#endif
}

// For x that is known not to be above 0, or 89 if kMayOverflow. Results that would be subnormal, and slow, are 0.
template <bool kMayOverflow = false>
HWY_INLINE Floats exp_of_bounded(Floats x) {
  constexpr float kLog2e = 1.44269502F;
  constexpr float kLog2eRest = 1.92596303e-8F;
  constexpr float kLeast = -87.3F;
  const Floats bounded = at_least(x, kLeast);
  const Floats whole = hn::Round(bounded * splat(kLog2e));
  const Floats fraction = hn::MulAdd(bounded, splat(kLog2eRest), hn::MulSub(bounded, splat(kLog2e), whole));
  return hn::IfThenZeroElse(x < splat(kLeast), exp2_parts<kMayOverflow>(whole, fraction));
}

HWY_INLINE Floats exp(Floats x) { return exp_of_bounded<true>(at_most(x, 89)); }

HWY_INLINE Floats sigmoid(Floats x) { return splat(1) / (splat(1) + exp(hn::Neg(x))); }

// The chance that a standard normal variable exceeds t, for t >= 0.
HWY_INLINE Floats normal_tail(Floats t) {
  const Floats exponent = polynomial(at_most(t, kNormalTailVanishes), ORTMLX_NORMAL_TAIL_FIT);
  const Floats whole = hn::Round(exponent);
  return hn::IfThenZeroElse(t > splat(kNormalTailVanishes), exp2_parts(whole, exponent - whole));
}

HWY_INLINE Floats erf(Floats x) {
  const Floats size = hn::Abs(x);
  const Floats near = size * polynomial(x * x, 1.12837917F, -0.376126093F, 0.11282838F, -0.0267581558F, 0.00471992815F);
  const Floats far = hn::NegMulAdd(splat(2), normal_tail(size * splat(1.41421356F)), splat(1));
  return hn::CopySignToAbs(hn::IfThenElse(size < splat(0.5F), near, far), x);
}

HWY_INLINE Floats gelu(Floats x) {
  const Floats tail = normal_tail(hn::Abs(x));
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

// Applies an activation to `rows` rows that lie `stride` apart.
HWY_NOINLINE inline void activate(float* to, const float* from, int64_t length, Activation kind, int rows = 1,
                                  int64_t stride = 0) {
  const auto apply = [&](const auto& function) ORTMLX_INLINED {
    for (int row = 0; row < rows; ++row) map(to + row * stride, from + row * stride, length, function);
  };
  switch (kind) {
    case Activation::none: return;
    case Activation::relu: return apply([](Floats x) ORTMLX_INLINED { return at_least(x, 0); });
    case Activation::relu6: return apply([](Floats x) ORTMLX_INLINED { return at_most(at_least(x, 0), 6); });
    case Activation::gelu: return apply([](Floats x) ORTMLX_INLINED { return gelu(x); });
    case Activation::gelu_tanh:
      return apply([](Floats x)
                       ORTMLX_INLINED { return x * sigmoid(x * polynomial(x * x, 1.59576912F, 0.0713548163F)); });
    case Activation::silu: return apply([](Floats x) ORTMLX_INLINED { return x * sigmoid(x); });
    case Activation::hard_swish:
      return apply([](Floats x) ORTMLX_INLINED { return x * at_most(at_least(polynomial(x, 0.5F, 1.0F / 6), 0), 1); });
  }
}

// The greatest element of a row, ignoring NaNs or not.
HWY_INLINE float row_max(const float* row, int length) {
  Floats top = splat(-INFINITY);
  int i = 0;
  for (Floats other = top; i + 2 * kLanes <= length; i += 2 * kLanes) {
    other = hn::Max(hn::LoadU(kFloats, row + i), hn::LoadU(kFloats, row + i + kLanes));
    top = hn::Max(top, other);
  }
  for (; i < length; i += kLanes) top = hn::Max(top, hn::LoadNOr(top, kFloats, row + i, length - i));
  return hn::ReduceMax(kFloats, top);
}

// Writes a softmax's numerators and returns its denominator.
HWY_INLINE float exponentiate_row(float* to, const float* from, int length) {
  const Floats top = splat(row_max(from, length));
  Floats sum = splat(0);
  for_each_vector(length, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    const Floats value = exp_of_bounded(load(kFloats, from + i, n) - top);
    store(kFloats, value, to + i, n);
    sum += n == kLanes ? value : hn::IfThenElseZero(hn::FirstN(kFloats, n), value);
  });
  return hn::ReduceSum(kFloats, sum);
}

template <class Half>
HWY_INLINE void widen(float* to, const Half* from, int64_t length) {
  for_each_vector(length,
                  [&](int64_t i, int64_t n) ORTMLX_INLINED { store(kFloats, load_floats(from + i, n), to + i, n); });
}

// Four columns of as many rows as `tag` has lanes.
template <class Tag>
HWY_INLINE void transpose_four(Tag tag, float* to, int64_t to_stride, const float* from, int64_t from_stride) {
  const hn::FixedTag<float, 4> four;
  const auto in = [&](int i) ORTMLX_INLINED {
    const auto low = hn::LoadU(four, from + i * from_stride);
    if constexpr (hn::MaxLanes(Tag()) == 4) return low;
    else return hn::Combine(tag, hn::LoadU(four, from + (i + 4) * from_stride), low);
  };
  const auto even_low = hn::InterleaveLower(tag, in(0), in(2));
  const auto odd_low = hn::InterleaveLower(tag, in(1), in(3));
  const auto even_high = hn::InterleaveUpper(tag, in(0), in(2));
  const auto odd_high = hn::InterleaveUpper(tag, in(1), in(3));
  hn::StoreU(hn::InterleaveLower(tag, even_low, odd_low), tag, to);
  hn::StoreU(hn::InterleaveUpper(tag, even_low, odd_low), tag, to + to_stride);
  hn::StoreU(hn::InterleaveLower(tag, even_high, odd_high), tag, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(tag, even_high, odd_high), tag, to + 3 * to_stride);
}

// to[column][row] = from[row][column], for elements of four bytes. The last squares overlap those before them.
HWY_NOINLINE inline void transpose(float* to, int64_t to_stride, const float* from, int64_t from_stride, int rows,
                                   int columns) {
  const auto in_squares = [&](auto tag) ORTMLX_INLINED {
    constexpr int kRows = hn::MaxLanes(decltype(tag)());
    for (int next_column = 0; next_column < columns; next_column += 4) {
      const int column = std::min(next_column, columns - 4);
      for (int next_row = 0; next_row < rows; next_row += kRows) {
        const int row = std::min(next_row, rows - kRows);
        transpose_four(tag, to + column * to_stride + row, to_stride, from + row * from_stride + column, from_stride);
      }
    }
  };
  if (columns >= 4 && rows >= 8) return in_squares(hn::CappedTag<float, 8>());
  if (columns >= 4 && rows >= 4) return in_squares(hn::FixedTag<float, 4>());
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < rows; ++row)
      hwy::CopyBytes<4>(from + row * from_stride + column, to + column * to_stride + row);
  }
}

// Returns rows x columns strided elements as one contiguous block: in place if they are one, else in `block`.
template <class T>
const T* gather_block(T* block, const T* from, int64_t row_stride, int64_t stride, int rows, int columns) {
  if ((stride == 1 || columns == 1) && (rows == 1 || row_stride == columns)) return from;
  if (sizeof(T) == 4 && row_stride == 1 && rows > 1 && stride != 0) {
    transpose(reinterpret_cast<float*>(block), columns, reinterpret_cast<const float*>(from), stride, columns, rows);
    return block;
  }
  const hn::ScalableTag<T> tag;
  int row = 0;
  if (stride == 0 && columns == 2 && row_stride == 1) {
    for (constexpr int kStep = hn::MaxLanes(tag); row + kStep <= rows; row += kStep) {
      hn::StoreInterleaved2(hn::LoadU(tag, from + row), hn::LoadU(tag, from + row), tag, block + 2 * row);
    }
  }
  for (; row < rows; ++row) {
    T* to = block + int64_t{row} * columns;
    const T* source = from + row * row_stride;
    if (stride == 1) {
      copy_row(to, source, columns);
    } else if (stride == 0) {
      for_each_vector<hn::MaxLanes(tag)>(
          columns, [&](int64_t i, int64_t n) ORTMLX_INLINED { store(tag, hn::Set(tag, *source), to + i, n); });
    } else if (stride == -1) {
      for (int i = 0; i < columns; ++i) to[i] = source[-i];
    } else if (constexpr int64_t kStep = hn::MaxLanes(tag); stride == 2 && columns > kStep) {
      // The odd elements of vectors that start one earlier, so that nothing past the last is read.
      to[0] = source[0];
      for (int64_t next = 1; next < columns; next += kStep) {
        const int64_t i = std::min(next, columns - kStep);
        hn::StoreU(hn::ConcatOdd(tag, hn::LoadU(tag, source + 2 * i - 1 + kStep), hn::LoadU(tag, source + 2 * i - 1)),
                   tag, to + i);
      }
    } else {
      for (int i = 0; i < columns; ++i) to[i] = source[i * stride];
    }
  }
  return block;
}

// Calls `use` with an unsigned integer of `size` bytes.
template <class Use>
HWY_INLINE auto with_size(size_t size, const Use& use) {
  if (size == 1) return use(uint8_t{});
  if (size == 2) return use(uint16_t{});
  return size == 4 ? use(uint32_t{}) : use(uint64_t{});
}

}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
