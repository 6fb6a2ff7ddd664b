#include "fused/quantized.h"

namespace ortmlx::fused {

array unpack_codes(const array& bytes, int bits) {
  if (bits == 8) return bytes;
  std::vector<int> shifts;
  for (int shift = 0; shift < 8; shift += bits) shifts.push_back(shift);
  const array shifted = mx::right_shift(mx::expand_dims(bytes, -1), table(shifts, mx::uint8));
  return mx::flatten(mx::bitwise_and(shifted, scalar((1 << bits) - 1, mx::uint8)), -2);
}

array Range::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  const auto single = [](const array& y) { return mx::reshape(y, {1}); };
  return mx::concatenate({mx::minimum(single(mx::min(x, /*keepdims=*/true)), scalar_like(0, x)),
                          mx::maximum(single(mx::max(x, /*keepdims=*/true)), scalar_like(0, x))});
}

array Quantize::define(const Arrays& inputs) const {
  const int bits = is_narrow(type) ? bits_of(type) : 8 * static_cast<int>(size_of(type));
  const double least = mx::issubdtype(dtype_of(carrier_of(type)), mx::signedinteger) ? -std::ldexp(1, bits - 1) : 0;
  const array y = mx::round(widened(scalar_value(inputs[1]) == 1.0 ? inputs[0] : inputs[0] / inputs[1])) + inputs[2];
  const array low = scalar_like(least, y);
  return mx::astype(mx::where(y > low, mx::minimum(y, scalar_like(least + std::ldexp(1, bits) - 1, y)), low),
                    dtype_of(carrier_of(type)));
}

array Dequantize::define(const Arrays& inputs) const {
  const array& scales = inputs[1];
  const array codes = mx::astype(split_axis(unpack_codes(inputs[0], bits), 1, {scales.shape(1), block}), mx::float32);
  const array zeros = inputs.size() > 2 ? mx::expand_dims(widened(inputs[2]), 2) : scalar_like(1 << (bits - 1), codes);
  const array rows = mx::flatten(mx::astype((codes - zeros) * mx::expand_dims(widened(scales), 2), scales.dtype()), 1);
  return mx::transpose(mx::slice(rows, {0, 0}, {rows.shape(0), depth}));
}

}  // namespace ortmlx::fused
