// Quantisation, and the products and convolutions of 8-bit integers, whose sums are exact.
#include "fused/product.h"
#include "fused/quantized.h"
#include "ops/casts.h"
#include "ops/registry.h"
#include "ops/slicing.h"
#include "ops/window_attributes.h"

namespace ortmlx::ops {
namespace {

array integers(const array& x) { return mx::astype(x, mx::int32); }

// Aligns a scale or a zero point with x: one for all, one for each position of an axis, or one for each block.
array aligned(const array& parameter, const array& x, int64_t given_axis, int64_t block = 0) {
  if (parameter.size() == 1 && (block == 0 || parameter.ndim() <= 1)) return mx::reshape(parameter, {});
  const int axis = to_axis(given_axis, x);
  const int size = x.shape(axis);
  if (block == 0) {
    return mx::expand_dims(with_shape(parameter, {size}, "a scale or zero point"), axis_range(1, rank_of(x) - axis));
  }
  Shape shape = x.shape();
  shape[axis] = with_rank(parameter, rank_of(x), "a scale or zero point").shape(axis);
  return for_each_position(with_shape(parameter, shape, "a scale or zero point"), axis, block, size);
}

array to_integers(const array& x, const array& scale, const array& zero_point, Type type) {
  return fused::make(fused::Quantize{type}, x.shape(), {x, scale, singles(zero_point)}, dtype_of(carrier_of(type)));
}

Lowering quantize(const Node& node) {
  const Type type = node.output_types[0];
  if (type == Type::i32) reject("quantising to int32 is not implemented");
  return [type, encode = encoder(node), scale_type = node.input_types[1],
          precision = static_cast<Type>(node.integer("precision", 0)), axis = node.integer("axis", 1),
          block = node.integer("block_size", 0)](const Inputs& in) {
    const array scale = aligned(decoded(in[1], scale_type), in[0], axis, block);
    const mx::Dtype own = is_float(type_of(scale)) ? scale.dtype() : mx::float32;
    const mx::Dtype dtype = precision == Type::none ? own : dtype_of(precision);
    const array x = mx::astype(in[0], dtype);
    const array divisor = mx::astype(scale, dtype);
    const array zero_point = in.has(2) ? aligned(decoded(in[2], type), in[0], axis, block) : scalar(0, mx::float32);
    return is_narrow_float(type) ? encode(singles(x / divisor) + zero_point)
                                 : to_integers(x, divisor, zero_point, type);
  };
}

Lowering dequantize(const Node& node) {
  return [types = node.input_types, dtype = dtype_of(node.output_types[0]), axis = node.integer("axis", 1),
          block = node.integer("block_size", 0)](const Inputs& in) {
    const auto values = [&](size_t index) {
      const array x = decoded(in[index], types[index]);
      return index == 0 ? x : aligned(x, in[0], axis, block);
    };
    const array centered = in.has(2) ? singles(values(0)) - singles(values(2)) : singles(values(0));
    return mx::astype(centered * singles(values(1)), dtype);
  };
}

Arrays quantize_dynamically(const array& x) {
  const array zero = scalar_like(0, x);
  const array range = x.size() == 0 ? filled({2}, 0, x.dtype()) : fused::make(fused::Range{}, {2}, {x});
  const array least = pick(range, 0, 0);
  const array greatest = pick(range, 0, 1);
  const array scale = mx::where(greatest == least, scalar_like(1, x), (greatest - least) / scalar_like(255, x));
  const array zero_point = to_integers(-least, scale, zero, Type::u8);
  return {to_integers(x, scale, zero_point, Type::u8), scale, zero_point};
}

// A vector has an entry for each row of the left factor; any other shape broadcasts as it is.
array for_rows(const array& parameter, const array& a) {
  if (parameter.size() == 1) return mx::reshape(parameter, {});
  return parameter.ndim() == 1 && a.ndim() > 1 ? mx::expand_dims(parameter, 1) : parameter;
}

array for_columns(const array& parameter) { return parameter.size() == 1 ? mx::reshape(parameter, {}) : parameter; }

// (a - its zero point) times (b - its zero point). The kernels multiply uint8 by int8, and the zero points
// are made up for with sums of rows and columns.
array centered_product(array a, array b, const Value& a_zero, const Value& b_zero) {
  if (a.ndim() == 1)
    return mx::squeeze(centered_product(mx::expand_dims(a, 0), b, a_zero, b_zero), b.ndim() == 1 ? -1 : -2);
  if (b.ndim() == 1) return mx::squeeze(centered_product(a, mx::expand_dims(b, 1), a_zero, b_zero), -1);
  const auto recenter = [](array& x, const array& zero, mx::Dtype wanted) {
    if (x.dtype() == wanted) return integers(zero);
    const array shift = scalar(wanted == mx::uint8 ? 128 : -128, mx::int32);
    x = mx::astype(integers(x) + shift, wanted);
    return integers(zero) + shift;
  };
  const auto is_zero = [](const Value& zero) {
    const WeightPtr weight = zero ? viewed_weight(*zero) : nullptr;
    return !zero || (weight && std::ranges::all_of(weight->integers(), [](int64_t x) { return x == 0; }));
  };
  const bool is_a_centered = a.dtype() == mx::uint8 && is_zero(a_zero);
  const bool is_b_centered = b.dtype() == mx::int8 && is_zero(b_zero);
  const array left = recenter(a, a_zero ? for_rows(*a_zero, a) : scalar(0, mx::int32), mx::uint8);
  const array right = recenter(b, b_zero ? for_columns(*b_zero) : scalar(0, mx::int32), mx::int8);
  array sums = fused::byte_product(a, b);
  if (sums.size() == 0 || a.shape(-1) == 0) return sums;
  const Shape shape = sums.shape();
  if (!is_a_centered) sums = sums - left * mx::sum(integers(b), -2, /*keepdims=*/true);
  if (!is_b_centered)
    sums = sums - right * (mx::sum(integers(a), -1, /*keepdims=*/true) - left * scalar(a.shape(-1), mx::int32));
  return with_shape(sums, shape, "the product with its zero points");
}

array centered_conv(const array& x, const array& weights, const Value& x_zero, const Value& weights_zero,
                    const WindowAttributes& attributes, int groups) {
  const fused::Window window = attributes.for_convolution(x, weights, groups);
  const array zero = x_zero ? mx::reshape(*x_zero, {}) : scalar_like(0, x);
  const int channels = weights.shape(0);
  const Shape shape = window.result_shape(x.shape(0), channels);
  if (x.size() == 0 || element_count(shape) == 0) return filled(shape, 0, mx::int32);
  const array offsets = weights_zero ? aligned(*weights_zero, weights, 0) : scalar_like(0, weights);
  // Short sums are exact in float32, whose kernels suit thin groups far better.
  if (weights.size() / channels <= (1 << 24) / (255 * 255)) {
    return integers(
        fused::conv(singles(x) - singles(zero), singles(weights) - singles(offsets), std::nullopt, window, groups));
  }
  const Value columns = offsets.size() == 1 ? offsets : mx::reshape(offsets, {groups, 1, -1});
  return window.convolve(x, weights, zero, groups,
                         [&](const array& a, const array& b) { return centered_product(a, b, zero, columns); });
}

array requantized(const array& sums, const array& scale, const Inputs& in) {
  const array gain = scale / singles(mx::reshape(in[6], {}));
  return fused::Quantize{type_of(in[7])}.define(
      {singles(sums) * gain, scalar_like(1, gain), singles(mx::reshape(in[7], {}))});
}

array scaled_product(const array& a, const array& b, const array& a_scale, const array& b_scale, const Value& a_zero,
                     const Value& b_zero, const Value& bias) {
  const array y =
      singles(centered_product(a, b, a_zero, b_zero)) * (singles(for_rows(a_scale, a)) * singles(for_columns(b_scale)));
  return mx::astype(bias ? y + singles(*bias) : y, b_scale.dtype());
}

}  // namespace

void declare_quantization(Registry& op) {
  for (const char* domain : {"", kMicrosoft}) {
    op("QuantizeLinear", domain).narrow_types().build(quantize);
    op("DequantizeLinear", domain).narrow_types().build(dequantize);
  }
  op("DynamicQuantizeLinear").lower([](const Inputs& in) { return quantize_dynamically(in[0]); });
  op("MatMulInteger").lower([](const Inputs& in) {
    return centered_product(in[0], in[1], in.optional(2), in.optional(3));
  });
  op("QLinearMatMul").lower([](const Inputs& in) {
    return requantized(centered_product(in[0], in[3], in[2], in[5]),
                       singles(for_rows(in[1], in[0])) * singles(for_columns(in[4])), in);
  });
  op("MatMulIntegerToFloat", kMicrosoft).lower([](const Inputs& in) {
    return scaled_product(in[0], in[1], in[2], in[3], in.optional(4), in.optional(5), in.optional(6));
  });
  op("DynamicQuantizeMatMul", kMicrosoft).lower([](const Inputs& in) {
    const Arrays a = quantize_dynamically(in[0]);
    return scaled_product(a[0], in[1], a[1], in[2], a[2], in.optional(3), in.optional(4));
  });
  op("ConvInteger").build([](const Node& node) {
    return [attributes = WindowAttributes(node), groups = node.count("group", 1)](const Inputs& in) {
      return centered_conv(in[0], in[1], in.optional(2), in.optional(3), attributes, groups);
    };
  });
  op("QLinearConv").build([](const Node& node) {
    return [attributes = WindowAttributes(node), groups = node.count("group", 1)](const Inputs& in) {
      const array sums = centered_conv(in[0], in[3], in[2], in[5], attributes, groups);
      return requantized(in.has(8) ? sums + aligned(in[8], sums, 1) : sums,
                         mx::reshape(in[1], {}) * aligned(in[4], sums, 1), in);
    };
  });
}

}  // namespace ortmlx::ops
