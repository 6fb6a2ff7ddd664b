#include "ops/block_quantization.h"

#include <bit>

#include "fused/check.h"
#include "fused/product.h"
#include "ops/casts.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

int bits_of_codes(const Node& node) {
  const int bits = node.count("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) reject("codes of ", bits, " bits are not implemented");
  return bits;
}

array as_rows(const array& x, int rows, int64_t length, const char* name) {
  if (static_cast<int64_t>(x.size()) != rows * length)
    reject(name, " must have ", rows, " rows of ", length, " elements");
  return mx::reshape(x, {rows, to_size(length)});
}

array zeros_per_block(const array& zero_points, int columns, int blocks, int bits, mx::Dtype dtype) {
  if (zero_points.dtype() != mx::uint8)
    return mx::astype(as_rows(zero_points, columns, blocks, "the zero points"), dtype);
  const array packed = as_rows(zero_points, columns, ceil_div<int64_t>(int64_t{blocks} * bits, 8), "the zero points");
  return mx::astype(slice_axis(fused::unpack_codes(packed, bits), 1, 0, blocks), dtype);
}

array with_bias(const array& y, const Value& bias) {
  return bias ? y + with_shape(*bias, {y.shape(-1)}, "the bias") : y;
}

Lowering matmul_nbits(const Node& node) {
  const fused::Dequantize format{bits_of_codes(node), node.count("block_size"), node.count("K"),
                                 node.integer("accuracy_level", 0) == 4};
  if (format.block < 16 || !std::has_single_bit<unsigned>(format.block))
    reject("block_size is not a power of two from 16 on");
  if (node.flag("weight_prepacked")) reject("weights packed for another provider are not implemented");
  return [format, columns = node.count("N")](const Inputs& in) {
    if (in[1].size() == 0)
      return with_bias(fused::product(mx::zeros_like(in[0]), filled({format.depth, columns}, 0, in[0].dtype())),
                       in.optional(5));
    array factor = quantized_factor(format, columns, in[1], in[2], in.optional(3));
    if (in.has(4)) {
      // Each step of the depth names its block.
      const Arrays parts = factor.inputs();
      const array blocks = fused::checked_indices(slice_axis(with_rank(in[4], 1, "g_idx"), 0, 0, format.depth),
                                                  parts[1].shape(1), in.node());
      const auto spread = [&](const array& x) { return widened(mx::take(fused::unfolded(x), blocks, 1)); };
      const array codes = mx::astype(
          slice_axis(fused::unpack_codes(fused::unfolded(parts[0]), format.bits), 1, 0, format.depth), mx::float32);
      const array zeros = parts.size() > 2 ? spread(parts[2]) : scalar_like(1 << (format.bits - 1), codes);
      factor = mx::transpose(mx::astype((codes - zeros) * spread(parts[1]), in[0].dtype()));
    }
    return with_bias(fused::product(in[0], factor), in.optional(5));
  };
}

Lowering gather_block_quantized(const Node& node) {
  const Type type = node.input_types.at(0);
  return [type, bits = type == Type::u8 ? bits_of_codes(node) : 8, given_block = node.integer("block_size", 128),
          gathered = node.integer("gather_axis", 0), quantised = node.integer("quantize_axis", 1)](const Inputs& in) {
    const int axis = to_axis(gathered, in[0]);
    const int block_axis = to_axis(quantised, in[0]);
    const int size = in[0].shape(axis);
    if (size == 0 || (bits < 8 && axis == rank_of(in[0]) - 1)) reject("an empty or packed axis cannot be gathered");
    const array given = mx::flatten(mx::astype(in[1], mx::int64));
    const auto number = [&](int64_t value) { return scalar_like(value, given); };
    const array is_valid = given >= number(-size) && given < number(size);
    const array indices = mx::where(is_valid, mx::remainder(given, number(size)), number(0));

    const auto values = [&](const array& x) {
      return mx::astype(decoded(fused::unpack_codes(x, bits), type), mx::float32);
    };
    const array codes = values(mx::take(in[0], indices, axis));
    const int64_t block =
        given_block > 0 ? given_block : std::max(axis == block_axis ? size : codes.shape(block_axis), 1);
    const auto rows = [&](const array& x) {
      const int needed = axis == block_axis ? static_cast<int>(ceil_div<int64_t>(size, block)) : size;
      if (with_rank(x, rank_of(codes), "a scale or zero point").shape(axis) == 1) return x;
      if (x.shape(axis) != needed) reject("a scale or zero point must have ", needed, " entries along axis ", axis);
      return mx::take(x, axis == block_axis ? mx::floor_divide(indices, number(block)) : indices, axis);
    };
    const auto spread = [&](const array& x) {
      return axis == block_axis ? x : for_each_position(x, block_axis, block, codes.shape(block_axis));
    };
    const array scales = widened(rows(in[2]));
    const array zeros = in.has(3) ? spread(slice_axis(values(rows(in[3])), rank_of(codes) - 1, 0, scales.shape(-1)))
                                  : scalar_like(type == Type::u8 ? 1 << (bits - 1) : 0, codes);
    const array y = mx::where(mx::expand_dims(is_valid, axis_range(1, rank_of(codes) - axis)),
                              (codes - zeros) * spread(scales), scalar_like(0, codes));
    Shape shape = codes.shape();
    shape.erase(shape.begin() + axis);
    shape.insert(shape.begin() + axis, in[1].shape().begin(), in[1].shape().end());
    return mx::reshape(mx::astype(with_shape(y, codes.shape(), "the scaled data"), in[2].dtype()), shape);
  };
}

// `values` is [columns, depth], in float32.
array scaled_product(const array& a, const array& values, const array& scales, int block, const Value& bias) {
  const array spread =
      for_each_position(with_rank(scales, 2, "the scales"), 1, block, with_rank(values, 2, "B").shape(1));
  return with_bias(fused::product(a, mx::transpose(mx::astype(values * spread, a.dtype()))), bias);
}

Lowering fp8_product(const Node& node) {
  Node rounding;
  rounding.output_types = {Type::f8e4m3fn};
  return [block = node.count("block_size", 128), encode = encoder(rounding)](const Inputs& in) {
    const array gain = in.has(3) ? mx::reshape(in[3], {}) : scalar(1, mx::float32);
    const array a =
        in.has(3) ? mx::astype(decoded(encode(widened(in[0]) / gain), Type::f8e4m3fn) * gain, in[0].dtype()) : in[0];
    return scaled_product(a, decoded(fused::unfolded(in[1]), Type::f8e4m3fn), fused::unfolded(in[2]), block,
                          in.optional(4));
  };
}

Lowering fp4_product(const Node& node) {
  return [block = node.count("block_size", 16)](const Inputs& in) {
    const array values = decoded(fused::unpack_codes(fused::unfolded(in[1]), 4), Type::f4e2m1);
    return scaled_product(in[0], values, decoded(fused::unfolded(in[2]), Type::f8e4m3fn) * mx::reshape(in[3], {}),
                          block, in.optional(5));
  };
}

}  // namespace

array quantized_factor(const fused::Dequantize& format, int columns, const array& codes, const array& scales,
                       const Value& zero_points) {
  const auto blocks = static_cast<int>(ceil_div<int64_t>(format.depth, format.block));
  Arrays parts{as_rows(codes, columns, int64_t{blocks} * format.block * format.bits / 8, "the quantised weights"),
               as_rows(scales, columns, blocks, "the scales")};
  if (zero_points) parts.push_back(zeros_per_block(*zero_points, columns, blocks, format.bits, scales.dtype()));
  return fused::make(format, {format.depth, columns}, std::move(parts), scales.dtype());
}

void declare_block_quantization(Registry& op) {
  op("MatMulNBits", kMicrosoft).build(matmul_nbits);
  op("GatherBlockQuantized", kMicrosoft).narrow_types().build(gather_block_quantized);
  op("MatMulBlockQuantizedFp8Weight", kMicrosoft).narrow_types().build(fp8_product);
  op("MatMulBlockQuantizedFp4Weight", kMicrosoft).build(fp4_product);
}

}  // namespace ortmlx::ops
