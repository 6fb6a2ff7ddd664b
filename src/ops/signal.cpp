// Fourier transforms, windows and mel filters. Transforms are matrix products, which both devices compute at
// full speed and in every precision.
#include <bit>
#include <cmath>
#include <numbers>

#include "fused/product.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

// Signals here are [..., length, parts], with one part if real and two if complex.

// Longer transforms are split into shorter ones.
constexpr int kLongestDirect = 512;

array part(const array& z, int index) { return slice_axis(z, rank_of(z) - 1, index, index + 1); }
array conjugated(const array& z) { return z * table(std::array{1, -1}, z.dtype()); }

// With zeros, or cut short.
array with_length(const array& x, int64_t length) {
  return pad_axis(x, rank_of(x) - 2, 0, length - x.shape(-2), scalar_like(0, x));
}

// exp(2 pi i turns / period), with the angle reduced exactly. Zero turns count as one whole turn, whose sine is -2e-16:
// exported forms of atan2 need a negative mean to have a positive imaginary part in order to give pi, as with
// ONNX Runtime's rounding and in torch, and not minus pi.
array rotation(const array& turns, int64_t period, mx::Dtype dtype) {
  const array whole = scalar(period, mx::int64);
  const array phase =
      mx::astype(mx::where(turns == scalar_like(0, turns), whole, mx::remainder(turns, whole)), mx::float64);
  const array angle = phase * scalar(2 * std::numbers::pi / static_cast<double>(period), mx::float64);
  return mx::astype(mx::stack({mx::cos(angle), mx::sin(angle)}, -1), dtype);
}

array times_i(const array& z) { return mx::flip(conjugated(z), -1); }

array times(const array& a, const array& b) {
  return a.shape(-1) == 1 ? a * b : part(a, 0) * b + part(a, 1) * times_i(b);
}

array transform(const array& x, int sign, int bins);

array directly(const array& x, int sign, int bins) {
  const int length = x.shape(-2);
  const array factors = rotation(positions(length, 1) * positions(bins) * scalar(sign, mx::int64), length, x.dtype());
  const array matrix = x.shape(-1) == 1 ? factors : mx::stack({factors, times_i(factors)}, 1);
  return split_axis(fused::product(mx::flatten(x, -2), mx::reshape(matrix, {-1, 2 * bins})), -1, {bins, 2});
}

// Cooley and Tukey's method, on the signal as a matrix of `rows` rows.
array by_factors(const array& x, int sign, int rows) {
  const int length = x.shape(-2);
  const int columns = length / rows;
  const array down = transform(mx::swapaxes(split_axis(x, -2, {rows, columns}), -2, -3), sign, rows);
  const array twiddles = rotation(positions(columns, 1) * positions(rows) * scalar(sign, mx::int64), length, x.dtype());
  const array across = transform(mx::swapaxes(times(down, twiddles), -2, -3), sign, columns);
  return mx::flatten(mx::swapaxes(across, -2, -3), -3, -2);
}

// Bluestein's method, for a prime length: a convolution with a chirp.
array by_chirp(const array& x, int sign) {
  const int64_t length = x.shape(-2);
  const int padded = to_size(static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length)));
  const auto chirp = [&](const array& n, int direction) {
    return rotation(n * n * scalar(direction, mx::int64), 2 * length, x.dtype());
  };
  const array n = positions(padded);
  const array filter = transform(chirp(mx::minimum(n, scalar(padded, mx::int64) - n), -sign), -1, padded);
  const array ramp = chirp(positions(length), sign);
  const array spectrum = times(transform(with_length(times(x, ramp), padded), -1, padded), filter);
  return times(transform(spectrum, 1, static_cast<int>(length)), ramp * scalar_like(1.0 / padded, x));
}

// The first `bins` sums of x[n] exp(2 pi i sign n k / length).
array transform(const array& x, int sign, int bins) {
  const int length = x.shape(-2);
  if (length <= kLongestDirect) return directly(x, sign, bins);
  auto rows = static_cast<int>(std::sqrt(length));
  while (length % rows != 0) --rows;
  return with_length(rows == 1 ? by_chirp(x, sign) : by_factors(x, sign, rows), bins);
}

array checked_signal(const array& x) {
  if (x.ndim() < 2 || x.shape(-1) < 1 || x.shape(-1) > 2)
    reject("the last axis must hold one real or two complex parts");
  return widened(x);
}

array spectrum(const array& x, int sign, bool one_sided) {
  Shape shape = x.shape();
  shape.back() = 2;
  int& bins = shape[shape.size() - 2];
  if (bins == 0) reject("the length cannot be 0");
  if (one_sided) bins = bins / 2 + 1;
  return x.size() == 0 ? filled(shape, 0, x.dtype()) : transform(x, sign, bins);
}

Lowering dft(const Node& node) {
  return [listed = node.integer("axis", node.opset < 20 ? 1 : -2), inverse = node.flag("inverse"),
          one_sided = node.flag("onesided")](const Inputs& in) {
    const int axis = to_axis(in.has(2) ? in.integer(2) : listed, in[0]);
    if (axis == rank_of(in[0]) - 1) reject("the last axis cannot be transformed");
    array x = mx::moveaxis(checked_signal(in[0]), axis, -2);
    const bool is_half_spectrum = inverse && one_sided;
    const int length = to_size(in.has(1) ? in.integer(1) : (is_half_spectrum ? 2 * (x.shape(-2) - 1LL) : x.shape(-2)));
    if (is_half_spectrum) {
      x = with_length(x, length / 2 + 1);
      const array mirrored = mx::flip(slice_axis(x, rank_of(x) - 2, 1, (length + 1) / 2), -2);
      x = mx::concatenate({x, x.shape(-1) == 1 ? mirrored : conjugated(mirrored)}, -2);
    }
    array y = spectrum(with_length(x, length), inverse ? 1 : -1, one_sided && !inverse);
    if (inverse) y = (is_half_spectrum ? part(y, 0) : y) / scalar_like(length, y);
    return mx::astype(mx::moveaxis(y, -2, axis), in[0].dtype());
  };
}

Lowering stft(const Node& node) {
  return [one_sided = node.flag("onesided", true)](const Inputs& in) {
    const array x = checked_signal(in[0].ndim() == 2 ? mx::expand_dims(in[0], 2) : with_rank(in[0], 3, "the signal"));
    const int64_t size = x.shape(1);
    const int64_t parts = x.shape(2);
    const int64_t step = std::min(in.integer(1), size + 1);
    const int length = to_size(in.has(3) ? in.integer(3) : (in.has(2) ? static_cast<int64_t>(in[2].size()) : size));
    if (step < 1 || length > size) reject("frames of ", length, " samples, ", step, " apart, do not fit the signal");
    const Shape shape{x.shape(0), static_cast<int>((size - length) / step + 1), length, x.shape(2)};
    array frames = mx::as_strided(x, shape, {size * parts, step * parts, parts, 1}, 0);
    if (in.has(2)) frames = frames * mx::expand_dims(widened(with_shape(in[2], {length}, "the window")), 1);
    return mx::astype(spectrum(frames, -1, one_sided), in[0].dtype());
  };
}

Build cosine_window(double a0, double a1, double a2) {
  return [=](const Node& node) {
    return [=, periodic = node.flag("periodic", true), dtype = dtype_of(node.output_types[0])](const Inputs& in) {
      std::vector<double> values(to_size(in.integer(0)));
      const double step = 2 * std::numbers::pi / std::max(static_cast<double>(values.size()) - (periodic ? 0 : 1), 1.0);
      for (int n = 0; n < std::ssize(values); ++n)
        values[n] = a0 - a1 * std::cos(step * n) + a2 * std::cos(2 * step * n);
      return table(values, dtype);
    };
  };
}

Lowering mel_weight_matrix(const Node& node) {
  return [dtype = dtype_of(node.output_types[0])](const Inputs& in) {
    const Shape shape{to_size(in.integer(1)) / 2 + 1, to_size(in.integer(0))};
    const auto to_mel = [&](size_t index) { return std::log1p(in.number(index) / 700); };
    const auto bin = [&, low = to_mel(3), high = to_mel(4)](int64_t edge) {
      const double hertz = 700 * std::expm1(low + static_cast<double>(edge) * (high - low) / (shape[1] + 2.0));
      const double at = std::floor((in.number(1) + 1) * hertz / in.number(2));
      if (!(at >= 0 && at < shape[0])) reject("the frequency ", hertz, " is outside the spectrum");
      return static_cast<int64_t>(at);
    };
    std::vector<double> weights(element_count(shape));
    for (int64_t band = 0; band < shape[1]; ++band) {
      const int64_t peak = bin(band + 1);
      weights[peak * shape[1] + band] = 1;
      for (const int64_t foot : {bin(band), bin(band + 2)}) {
        for (int64_t at = std::min(foot, peak) + 1; at < std::max(foot, peak); ++at) {
          weights[at * shape[1] + band] = static_cast<double>(at - foot) / static_cast<double>(peak - foot);
        }
      }
    }
    return table(weights, shape, dtype);
  };
}

}  // namespace

void declare_signal(Registry& op) {
  op("DFT").host_inputs({1, 2}).build(dft);
  op("STFT").host_inputs({1, 3}).build(stft);
  op("HannWindow").host_inputs({0}).build(cosine_window(0.5, 0.5, 0));
  op("HammingWindow").host_inputs({0}).build(cosine_window(25.0 / 46, 21.0 / 46, 0));
  op("BlackmanWindow").host_inputs({0}).build(cosine_window(0.42, 0.5, 0.08));
  op("MelWeightMatrix").host_inputs({0, 1, 2, 3, 4}).build(mel_weight_matrix);
}

}  // namespace ortmlx::ops
