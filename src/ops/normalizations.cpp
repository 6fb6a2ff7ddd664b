// Normalisation layers.
#include "fused/statistics.h"
#include "fused/window.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// Aligns a parameter with the axes of x from the channels on, and widens it as x is widened.
array per_channel(const array& parameter, const array& x) {
  const int rank = rank_of(parameter);
  if (rank == 0 || rank >= rank_of(x) ||
      !std::equal(parameter.shape().begin(), parameter.shape().end(), x.shape().begin() + 1)) {
    reject("a parameter of shape ", bracketed(parameter.shape()), " does not match the channels");
  }
  return mx::expand_dims(mx::astype(parameter, widened(x).dtype()), axis_range(rank, rank_of(x) - 1));
}

struct Moments {
  array mean, variance;

  Moments(const array& x, const Axes& axes)
      : mean(fused::mean(widened(x), axes)), variance(fused::mean(mx::square(widened(x) - mean), axes)) {}
};

array inverse_deviation(const array& variance, double epsilon) {
  return mx::reciprocal(mx::sqrt(variance + scalar_like(epsilon, variance)));
}

Lowering layer_normalization(const Node& node) {
  const auto stash = dtype_of(static_cast<Type>(node.integer("stash_type", 1)));
  return [stash, given = node.integer("axis", -1), epsilon = node.number("epsilon", 1e-5F),
          wants_moments = node.has_output(1) || node.has_output(2)](const Inputs& in) {
    const array& x = in[0];
    const int axis = to_axis(given, x);
    Arrays outputs{fused::norm(x, axis, in[1], in.optional(2), epsilon, /*centered=*/true)};
    if (wants_moments) {
      const Moments moments(x, axis_range(axis, rank_of(x)));
      outputs.push_back(mx::astype(moments.mean, stash));
      outputs.push_back(mx::astype(inverse_deviation(moments.variance, epsilon), stash));
    }
    return outputs;
  };
}

Lowering batch_normalization(const Node& node) {
  if (node.has_output(3) || node.has_output(4)) reject("the saved statistics of training are not implemented");
  return [epsilon = node.number("epsilon", 1e-5F), momentum = node.number("momentum", 0.9F),
          training = node.flag("training_mode", node.outputs.size() > 1)](const Inputs& in) {
    const array x = in[0].ndim() == 1 ? mx::expand_dims(in[0], 1) : in[0];
    array mean = per_channel(in[3], x);
    array variance = per_channel(in[4], x);
    Arrays outputs;
    if (training) {
      Axes axes = axis_range(rank_of(in[3]), rank_of(x));
      axes[0] = 0;
      const Moments batch(x, axes);
      const auto blend = [&](const array& running, const array& current, const array& like) {
        const array mixed = running * scalar_like(momentum, running) + current * scalar_like(1 - momentum, current);
        return mx::astype(mx::reshape(mixed, like.shape()), like.dtype());
      };
      outputs = {blend(mean, batch.mean, in[3]), blend(variance, batch.variance, in[4])};
      mean = batch.mean;
      variance = batch.variance;
    }
    const array gain = per_channel(in[1], x) * inverse_deviation(variance, epsilon);
    const array y = (widened(x) - mean) * gain + per_channel(in[2], x);
    outputs.insert(outputs.begin(), mx::reshape(mx::astype(y, x.dtype()), in[0].shape()));
    return outputs;
  };
}

array group_norm(const array& x, int64_t groups, const array& scale, const array& bias, double epsilon) {
  if (x.ndim() < 2) reject("the input must have a channel axis");
  if (x.size() == 0) return x;
  if (groups < 1 || x.shape(1) % groups != 0) reject(groups, " groups do not divide the channels");
  const array grouped = mx::reshape(x, {x.shape(0), static_cast<int>(groups), -1});
  const array normal = fused::norm(widened(grouped), 2, std::nullopt, std::nullopt, epsilon, /*centered=*/true);
  return mx::astype(mx::reshape(normal, x.shape()) * per_channel(scale, x) + per_channel(bias, x), x.dtype());
}

Lowering local_response(const Node& node) {
  return [size = node.count("size"), alpha = node.number("alpha", 1e-4F), beta = node.number("beta", 0.75F),
          bias = node.number("bias", 1)](const Inputs& in) {
    const array x = widened(in[0]);
    if (x.ndim() < 2) reject("the input must have a channel axis");
    if (x.size() == 0) return in[0];
    // The channels are the height of an image of one channel.
    const array squares = mx::reshape(mx::square(x), {x.shape(0), 1, x.shape(1), -1});
    const fused::Window window{{size, 1},           {1, 1},        {1, 1},
                               {(size - 1) / 2, 0}, {size / 2, 0}, {x.shape(1), squares.shape(3)}};
    const array means = mx::reshape(fused::pool(squares, window, fused::Pool::Kind::mean_with_padding), x.shape());
    const auto c = [&](double value) { return scalar_like(value, x); };
    return mx::astype(x * mx::exp(c(-beta) * mx::log(c(bias) + c(alpha) * means)), in[0].dtype());
  };
}

Lowering lp_normalization(const Node& node) {
  const int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) reject("attribute 'p' is ", p, ", not 1 or 2");
  return [p, given = node.integer("axis", -1)](const Inputs& in) {
    const array x = widened(in[0]);
    const array sum = mx::sum(p == 1 ? mx::abs(x) : mx::square(x), to_axis(given, x), /*keepdims=*/true);
    const array zero = scalar_like(0, x);
    return mx::astype(mx::where(sum == zero, zero, x / (p == 1 ? sum : mx::sqrt(sum))), in[0].dtype());
  };
}

}  // namespace

void declare_normalizations(Registry& op) {
  op("LayerNormalization").build(layer_normalization);
  op("RMSNormalization").build([](const Node& node) {
    return [axis = node.integer("axis", -1), epsilon = node.number("epsilon", 1e-5F)](const Inputs& in) {
      const array y = fused::norm(in[0], to_axis(axis, in[0]), in[1], std::nullopt, epsilon, /*centered=*/false);
      return mx::astype(y, in[1].dtype());
    };
  });
  op("BatchNormalization").opsets(7).build(batch_normalization);
  op("LRN").build(local_response);
  op("LpNormalization").build(lp_normalization);
  op("MeanVarianceNormalization").opsets(9).build([](const Node& node) {
    return [axes = node.find<std::vector<int64_t>>("axes").value_or(std::vector<int64_t>{0, 2, 3})](const Inputs& in) {
      const Moments moments(in[0], to_axes(axes, rank_of(in[0])));
      const array deviation = mx::sqrt(moments.variance) + scalar_like(1e-9, moments.variance);
      return mx::astype((widened(in[0]) - moments.mean) / deviation, in[0].dtype());
    };
  });
  op("InstanceNormalization").build([](const Node& node) {
    return [epsilon = node.number("epsilon", 1e-5F)](const Inputs& in) {
      return group_norm(in[0], static_cast<int64_t>(in[1].size()), in[1], in[2], epsilon);
    };
  });
  op("GroupNormalization").opsets(21).build([](const Node& node) {
    return [groups = node.get<int64_t>("num_groups"), epsilon = node.number("epsilon", 1e-5F)](const Inputs& in) {
      return group_norm(in[0], groups, in[1], in[2], epsilon);
    };
  });
}

}  // namespace ortmlx::ops
