// Random numbers. Each element is a hash of its position and the run's key, so a replayed plan draws anew.
#include <numbers>

#include "fused/statistics.h"
#include "ops/arithmetic.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

array word(uint64_t value) { return scalar(value, mx::uint64); }

// The finaliser of the SplitMix64 generator.
array mixed(array x) {
  x = (x ^ (x >> word(30))) * word(0xBF58476D1CE4E5B9);
  x = (x ^ (x >> word(27))) * word(0x94D049BB133111EB);
  return x ^ (x >> word(31));
}

// In [0, 1), as float64 for that type and else as float32. Each `stream` is independent of the others.
array uniform(const Inputs& in, const Shape& shape, mx::Dtype dtype, uint64_t stream = 0) {
  array position = word(0);
  for (const int size : shape)
    position = mx::expand_dims(position * word(size), -1) + mx::astype(positions(size), mx::uint64);
  const array bits = mixed(mixed(in.key() * word(2) + word(stream)) + position * word(0x9E3779B97F4A7C15));
  const int kept = dtype == mx::float64 ? 53 : 24;
  const array whole = mx::astype(bits >> word(64 - kept), dtype == mx::float64 ? dtype : mx::float32);
  return whole * scalar_like(std::ldexp(1, -kept), whole);
}

using Sampler = std::function<array(const Inputs&, const Shape&, mx::Dtype)>;

Sampler uniform_between(const Node& node) {
  return [low = double{node.number("low", 0)}, high = node.number("high", 1)](const Inputs& in, const Shape& shape,
                                                                              mx::Dtype dtype) {
    array u = uniform(in, shape, dtype);
    // Rounding to half precision must not reach 1.
    if (is_half(type_of(dtype))) u = mx::minimum(u, scalar_like(1 - mx::finfo(dtype).eps / 2, u));
    return scalar_like(low, u) + u * scalar_like(high - low, u);
  };
}

// By the Box-Muller transform.
Sampler normal(const Node& node) {
  return [mean = node.number("mean", 0), scale = node.number("scale", 1)](const Inputs& in, const Shape& shape,
                                                                          mx::Dtype dtype) {
    const array u = uniform(in, shape, dtype);
    const auto c = [&](double value) { return scalar_like(value, u); };
    const array turn = mx::cos((uniform(in, shape, dtype, 1) - c(0.5)) * c(2 * std::numbers::pi));
    return mx::sqrt(c(-2) * mx::log(c(1) - u)) * turn * c(scale) + c(mean);
  };
}

Build drawing(Sampler (*make_sampler)(const Node&)) {
  return [make_sampler](const Node& node) {
    return [sample = make_sampler(node), shape = to_shape(node.integers("shape")),
            dtype = dtype_of(node.output_types[0])](const Inputs& in) {
      return mx::astype(sample(in, in.has(0) ? in[0].shape() : shape, dtype), dtype);
    };
  };
}

Lowering multinomial(const Node& node) {
  return [count = node.count("sample_size", 1), dtype = dtype_of(node.output_types[0])](const Inputs& in) {
    const array& logits = with_rank(in[0], 2, "the input");
    if (logits.shape(1) == 0) reject("there are no classes");
    const array totals = mx::cumsum(fused::softmax(widened(logits), 1), 1);
    const array points = uniform(in, {logits.shape(0), count}, totals.dtype()) * mx::max(totals, 1, /*keepdims=*/true);
    return mx::astype(mx::minimum(count_not_above(totals, points), integer(logits.shape(1) - 1)), dtype);
  };
}

Lowering dropout(const Node& node) {
  return [mask_is_bool = node.opset >= 10](const Inputs& in) {
    const array& x = in[0];
    if (!in.has(2) || in.integer(2) == 0) return Arrays{x, filled(x.shape(), 1, mask_is_bool ? mx::bool_ : x.dtype())};
    const array wide = widened(x);
    const array ratio = in.has(1) ? mx::astype(mx::reshape(in[1], {}), wide.dtype()) : scalar_like(0.5, wide);
    const array kept = uniform(in, x.shape(), x.dtype()) >= ratio;
    return Arrays{mx::astype(mx::where(kept, wide / (scalar_like(1, wide) - ratio), scalar_like(0, wide)), x.dtype()),
                  kept};
  };
}

}  // namespace

void declare_random(Registry& op) {
  op("RandomUniform").random().build(drawing(uniform_between));
  op("RandomUniformLike").random().shapes_only().build(drawing(uniform_between));
  op("RandomNormal").random().build(drawing(normal));
  op("RandomNormalLike").random().shapes_only().build(drawing(normal));
  op("Bernoulli").random().build([](const Node& node) {
    return [dtype = dtype_of(node.output_types[0])](const Inputs& in) {
      return mx::astype(uniform(in, in[0].shape(), in[0].dtype()) < widened(in[0]), dtype);
    };
  });
  op("Multinomial").random().build(multinomial);
  op("Dropout").opsets(7).host_inputs({2}).random([](const Node& node) { return node.has_input(2); }).build(dropout);
}

}  // namespace ortmlx::ops
