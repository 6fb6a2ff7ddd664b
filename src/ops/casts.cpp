#include "ops/casts.h"

#include <cmath>

#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// A narrow float with a sign bit. Codes are given without the sign; -1 is none.
struct Format {
  int mantissa_bits, bias, sign, largest, infinity, nan;

  // The formats without a negative zero use its code for NaN.
  bool has_negative_zero() const { return nan != sign; }
};

Format format_of(Type type) {
  switch (type) {
    case Type::f8e4m3fn: return {3, 7, 0x80, 0x7E, -1, 0x7F};
    case Type::f8e4m3fnuz: return {3, 8, 0x80, 0x7F, -1, 0x80};
    case Type::f8e5m2: return {2, 15, 0x80, 0x7B, 0x7C, 0x7E};
    case Type::f8e5m2fnuz: return {2, 16, 0x80, 0x7F, -1, 0x80};
    default: return {1, 1, 0x8, 0x7, -1, -1};
  }
}

double value_of(int code, Type type) {
  if (type == Type::f8e8m0) return code == 0xFF ? NAN : std::ldexp(1, code - 127);
  const Format format = format_of(type);
  const int magnitude = code & (format.sign - 1);
  const int exponent = magnitude >> format.mantissa_bits;
  const int significand = magnitude - ((std::max(exponent, 1) - 1) << format.mantissa_bits);
  double value = std::ldexp(significand, std::max(exponent, 1) - format.bias - format.mantissa_bits);
  if (magnitude > format.largest || code == format.nan) value = magnitude == format.infinity ? INFINITY : NAN;
  return (code & format.sign) != 0 ? -value : value;
}

array word(int value) { return scalar(value, mx::int32); }

array encode_float(const array& x, const Format& format, bool saturates) {
  const array bits = mx::view(x, mx::int32);
  const array exponent = mx::clip((bits >> word(23)) & word(0xFF), word(128 - format.bias), word(200));
  // The step between neighbouring values is a power of two, so the quotient is exact.
  const array step = mx::view((exponent - word(format.mantissa_bits)) << word(23), mx::float32);
  const array steps = mx::astype(mx::minimum(mx::round(mx::abs(x) / step), scalar(256, mx::float32)), mx::int32);
  const array exact = ((exponent - word(128 - format.bias)) << word(format.mantissa_bits)) + steps;
  const int beyond =
      saturates || format.nan < 0 ? format.largest : (format.infinity >= 0 ? format.infinity : format.nan);
  const array code = mx::where(exact > word(format.largest), word(beyond), exact);
  const array is_signed = format.has_negative_zero() ? bits < word(0) : bits < word(0) && code != word(0);
  const array sign = mx::where(is_signed, word(format.sign), word(0));
  return mx::where(mx::isnan(x), format.nan < 0 ? word(format.sign) ^ sign : word(format.nan) | sign, code | sign);
}

// To a power of two. Codes 0 and 1 stand for values that are subnormal and barely normal in float32.
array encode_exponent(const array& x, std::string_view mode, bool saturates) {
  const array bits = mx::view(x, mx::int32) & word(INT32_MAX);
  const int carry = mode == "up" ? (1 << 23) - 1 : (mode == "nearest" ? 1 << 22 : 0);
  const array normal = (mx::minimum(bits, word(0x7F800000)) + word(carry)) >> word(23);
  const int least_for_one = mode == "up" ? (1 << 22) + 1 : (mode == "nearest" ? 3 << 21 : 1 << 23);
  const array code = mx::where(bits < word(1 << 23), mx::astype(bits >= word(least_for_one), mx::int32), normal);
  const array bounded = saturates ? mx::minimum(code, word(0xFE)) : mx::where(bits < word(1 << 22), word(0xFF), code);
  return mx::where(mx::isnan(x), word(0xFF), bounded);
}

array wrap_integer(const array& x, Type type) {
  const int sign = carrier_of(type) == Type::i8 ? 1 << (bits_of(type) - 1) : 0;
  return ((mx::astype(x, mx::int32) & word((1 << bits_of(type)) - 1)) ^ word(sign)) - word(sign);
}

Lowering cast(const Node& node) {
  return
      [encode = encoder(node), from = node.input_types[0]](const Inputs& in) { return encode(decoded(in[0], from)); };
}

Lowering bit_cast(const Node& node) {
  const Type from = node.input_types[0];
  const Type to = node.output_types[0];
  if (size_of(carrier_of(from)) != size_of(carrier_of(to)) || bits_of(from) != bits_of(to))
    reject("the types differ in width");
  return [to](const Inputs& in) {
    const mx::Dtype dtype = dtype_of(carrier_of(to));
    if (bits_of(to) < 8) return mx::astype(wrap_integer(in[0], to), dtype);
    // A truth value must stay 0 or 1.
    return to == Type::boolean ? mx::astype(in[0], dtype) : mx::view(in[0], dtype);
  };
}

}  // namespace

array decoded(const array& x, Type type) {
  if (!is_narrow_float(type)) return x;
  std::vector<double> values(256);
  for (int code = 0; code < 256; ++code) values[code] = value_of(code, type);
  return x.size() == 0 ? mx::astype(x, mx::float32) : mx::take(table(values, mx::float32), mx::astype(x, mx::int64));
}

std::function<array(const array&)> encoder(const Node& node) {
  return [to = node.output_types[0], saturates = node.flag("saturate", true),
          mode = node.choice("round_mode", {"up", "down", "nearest"})](const array& x) {
    const mx::Dtype dtype = dtype_of(carrier_of(to));
    if (!is_narrow(to)) return mx::astype(x, dtype);
    if (!is_narrow_float(to)) return mx::astype(wrap_integer(is_float(type_of(x)) ? mx::round(x) : x, to), dtype);
    const array single = mx::astype(x, mx::float32);
    return mx::astype(
        to == Type::f8e8m0 ? encode_exponent(single, mode, saturates) : encode_float(single, format_of(to), saturates),
        dtype);
  };
}

void declare_casts(Registry& op) {
  op("Cast").opsets(6).narrow_types().build(cast);
  op("CastLike").narrow_types().build(cast);
  op("BitCast").narrow_types().build(bit_cast);
}

}  // namespace ortmlx::ops
