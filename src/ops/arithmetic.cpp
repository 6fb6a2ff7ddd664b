// Elementwise arithmetic, comparisons, and logic.
#include "ops/arithmetic.h"

#include "fused/check.h"
#include "ops/casts.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

using Unary = array (*)(const array&, mx::StreamOrDevice);
using Binary = array (*)(const array&, const array&, mx::StreamOrDevice);

bool is_signed(const array& x) { return mx::issubdtype(x.dtype(), mx::signedinteger); }

array is_negative(const array& x) { return x < scalar_like(0, x); }

// The least integer divided by -1 traps in hardware, so -1 never reaches a division.
array without_minus_one(const array& divisor) {
  if (!is_signed(divisor)) return divisor;
  return mx::where(divisor == scalar_like(-1, divisor), scalar_like(1, divisor), divisor);
}

array divide(const Inputs& in) {
  if (is_float(type_of(in[0]))) return in[0] / in[1];
  return truncating_divide(in[0], fused::checked_divisor(in[1], in.node()));
}

array modulo(const Inputs& in, bool sign_of_dividend) {
  const array& a = in[0];
  const array zero = scalar_like(0, a);
  if (!is_float(type_of(a))) {
    const array b = without_minus_one(fused::checked_divisor(in[1], in.node()));
    const array rest = mx::remainder(a, b);
    return sign_of_dividend ? mx::where(rest != zero && is_negative(rest) != is_negative(a), rest - b, rest) : rest;
  }
  if (sign_of_dividend) {
    const array rest = mx::remainder(mx::abs(a), mx::abs(in[1]));
    return mx::where(is_negative(a), -rest, mx::where(a == rest, a, rest));
  }
  const array rest = mx::remainder(a, in[1]);
  return mx::where(rest == zero, mx::where(is_negative(in[1]), scalar_like(-0.0, a), zero), rest);
}

array integer_power(const array& base, const array& exponent) {
  const array x = mx::astype(base, mx::int64);
  const array n = mx::astype(exponent, mx::int64);
  const array one = scalar(1, mx::int64);
  // Only 1 and -1 have a negative power that does not truncate to zero.
  const array magnitude = mx::power(x, mx::where(is_negative(n), n & one, n));
  return mx::where(is_negative(n) && mx::abs(x) != one, scalar_like(0, x), magnitude);
}

array power(const Inputs& in) {
  const array& base = in[0];
  const array& exponent = in[1];
  const auto result = [&] {
    if (scalar_value(exponent) == 2.0 && exponent.size() == 1 && exponent.ndim() <= base.ndim()) {
      return mx::square(base);
    }
    if (base.dtype() == exponent.dtype() && is_float(type_of(base))) return mx::power(base, exponent);
    if (!is_float(type_of(base)) && !is_float(type_of(exponent))) return integer_power(base, exponent);
    const mx::Dtype wide = is_single_or_half(type_of(base)) ? mx::float32 : mx::float64;
    return mx::power(mx::astype(base, wide), mx::astype(exponent, wide));
  };
  return mx::astype(result(), base.dtype());
}

array shift(const array& x, const array& amount, bool left) {
  const array zero = scalar_like(0, x);
  const array in_range = amount >= zero && amount < scalar_like(8 * x.itemsize(), x);
  const array safe = mx::where(in_range, amount, zero);
  const array fill = left || !is_signed(x) ? zero : mx::where(is_negative(x), scalar_like(-1, x), zero);
  return mx::where(in_range, left ? x << safe : x >> safe, fill);
}

array fold(const Arrays& terms, Binary combine) {
  array result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) result = combine(result, terms[i], {});
  return result;
}

array wide_sum(Arrays terms) {
  for (array& term : terms) term = widened(term);
  return fold(terms, mx::add);
}

void declare_functions(Registry& op) {
  for (const auto& [name, function] : std::initializer_list<std::pair<const char*, Unary>>{
           {"Abs", mx::abs},         {"Acos", mx::arccos},
           {"Acosh", mx::arccosh},   {"Asin", mx::arcsin},
           {"Asinh", mx::arcsinh},   {"Atan", mx::arctan},
           {"Atanh", mx::arctanh},   {"BitwiseNot", mx::bitwise_invert},
           {"Ceil", mx::ceil},       {"Cos", mx::cos},
           {"Cosh", mx::cosh},       {"Erf", mx::erf},
           {"Exp", mx::exp},         {"Floor", mx::floor},
           {"Log", mx::log},         {"Neg", mx::negative},
           {"Not", mx::logical_not}, {"Reciprocal", mx::reciprocal},
           {"Round", mx::round},     {"Sigmoid", mx::sigmoid},
           {"Sin", mx::sin},         {"Sinh", mx::sinh},
           {"Sqrt", mx::sqrt},       {"Tan", mx::tan},
           {"Tanh", mx::tanh}}) {
    op(name).lower([function = function](const Inputs& in) {
      const array y = function(in[0], {});
      return mx::astype(y, in[0].dtype());
    });
  }
  op("Sign").lower([](const Inputs& in) { return mx::where(mx::isnan(in[0]), in[0], mx::sign(in[0])); });
  op("IsNaN").narrow_types().build([](const Node& node) {
    return [type = node.input_types[0]](const Inputs& in) { return mx::isnan(decoded(in[0], type)); };
  });
  op("IsInf").narrow_types().build([](const Node& node) {
    return [type = node.input_types[0], below = node.flag("detect_negative", true),
            above = node.flag("detect_positive", true)](const Inputs& in) {
      const array x = decoded(in[0], type);
      const array no = filled(x.shape(), false, mx::bool_);
      return (below ? x == lowest(x.dtype()) : no) || (above ? x == highest(x.dtype()) : no);
    };
  });
}

void declare_binary_operators(Registry& op) {
  for (const auto& [name, function] :
       std::initializer_list<std::pair<const char*, Binary>>{{"Add", mx::add},
                                                             {"And", mx::logical_and},
                                                             {"BitwiseAnd", mx::bitwise_and},
                                                             {"BitwiseOr", mx::bitwise_or},
                                                             {"BitwiseXor", mx::bitwise_xor},
                                                             {"Equal", mx::equal},
                                                             {"Greater", mx::greater},
                                                             {"GreaterOrEqual", mx::greater_equal},
                                                             {"Less", mx::less},
                                                             {"LessOrEqual", mx::less_equal},
                                                             {"Mul", mx::multiply},
                                                             {"Or", mx::logical_or},
                                                             {"Sub", mx::subtract},
                                                             {"Xor", mx::not_equal}}) {
    op(name).opsets(7).lower([function = function](const Inputs& in) { return function(in[0], in[1], {}); });
  }
  op("Div").opsets(7).lower(divide);
  op("Pow").opsets(7).lower(power);
  op("Mod").build(
      [](const Node& node) { return [fmod = node.flag("fmod")](const Inputs& in) { return modulo(in, fmod); }; });
  op("BitShift").build([](const Node& node) {
    return [left = node.choice("direction", {"LEFT", "RIGHT"}) == "LEFT"](const Inputs& in) {
      return shift(in[0], in[1], left);
    };
  });
}

}  // namespace

array truncating_divide(const array& a, const array& b) {
  if (!is_signed(a)) return mx::floor_divide(a, b);
  const array divisor = without_minus_one(b);
  const array floor = mx::floor_divide(a, divisor);
  const array rounded_down = is_negative(floor) && floor * divisor != a;
  return mx::where(b == scalar_like(-1, b), -a, floor + mx::astype(rounded_down, a.dtype()));
}

array count_not_above(const array& sorted, const array& points) {
  const array size = integer(sorted.shape(-1));
  array count = filled(points.shape(), 0, mx::int64);
  for (unsigned step = std::bit_floor<unsigned>(sorted.shape(-1)); step > 0; step /= 2) {
    const array next = count + integer(step);
    const array last = mx::take_along_axis(sorted, mx::minimum(next, size) - integer(1), -1);
    count = mx::where(next <= size && (last <= points || mx::isnan(points)), next, count);
  }
  return count;
}

void declare_arithmetic(Registry& op) {
  declare_functions(op);
  declare_binary_operators(op);
  op("Max").lower([](const Inputs& in) { return fold(in.all(), mx::maximum); });
  op("Min").lower([](const Inputs& in) { return fold(in.all(), mx::minimum); });
  op("Sum").lower([](const Inputs& in) {
    return in.has(2) ? mx::astype(wide_sum(in.all()), in[0].dtype()) : fold(in.all(), mx::add);
  });
  op("Mean").lower([](const Inputs& in) {
    const array sum = wide_sum(in.all());
    return mx::astype(sum / scalar_like(in.all().size(), sum), in[0].dtype());
  });
  op("Where").lower([](const Inputs& in) { return mx::where(in[0], in[1], in[2]); });
}

}  // namespace ortmlx::ops
