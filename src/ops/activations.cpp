// Activation functions and the softmax family.
#include "fused/pointwise.h"
#include "fused/statistics.h"
#include "ops/arithmetic.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// Lowers `formula(x, c)`, where x is widened and c makes a constant of its type.
template <class Formula>
Lowering pointwise(Formula formula) {
  return [formula](const Inputs& in) {
    const array x = as_floats(in[0]);
    return mx::astype(formula(x, [&](double value) { return scalar_like(value, x); }), in[0].dtype());
  };
}

Lowering fixed(Activation kind) {
  return [kind](const Inputs& in) { return fused::activate(in[0], kind); };
}

Lowering exponential_unit(double gamma, double alpha, double slope) {
  return pointwise(
      [=](const array& x, auto c) { return c(gamma) * mx::where(x > c(0), x, c(alpha) * mx::expm1(x * c(slope))); });
}

array hardmax(const array& x, int axis) {
  const array positions = mx::arange(x.shape(axis), mx::uint32);
  const array winner = mx::expand_dims(mx::argmax(x, axis), -1);
  return mx::moveaxis(mx::astype(winner == positions, x.dtype()), -1, axis);
}

// Before opset 13 these operators treat all axes from `axis` on as one.
Build along_axis(array (*function)(const array&, int)) {
  return [function](const Node& node) {
    const bool flattens = node.opset < 13;
    return [=, given = node.integer("axis", flattens ? 1 : -1)](const Inputs& in) {
      const array& x = in[0];
      const int axis = to_axis(given, x);
      if (x.size() == 0) return x;
      return mx::reshape(function(flattens ? mx::flatten(x, axis) : x, axis), x.shape());
    };
  };
}

array clip_to(const array& x, const Value& low, const Value& high) {
  const auto bound = [](const array& value) {
    if (value.size() != 1) reject("a bound must be a scalar");
    return mx::reshape(value, {});
  };
  const array floored = low ? mx::maximum(x, bound(*low)) : x;
  return high ? mx::minimum(floored, bound(*high)) : floored;
}

void declare_rectifiers(Registry& op) {
  op("Relu").lower([](const Inputs& in) { return fused::activate(in[0], Activation::relu); });
  op("PRelu").opsets(7).lower([](const Inputs& in) {
    const array& x = in[0];
    return mx::where(x < scalar_like(0, x), x * mx::broadcast_to(in[1], x.shape()), x);
  });
  op("LeakyRelu").build([](const Node& node) {
    return pointwise([alpha = node.number("alpha", 0.01F)](const array& x, auto c) {
      return alpha > 0 && alpha < 1 ? mx::maximum(x, x * c(alpha)) : mx::where(x < c(0), x * c(alpha), x);
    });
  });
  op("ThresholdedRelu").build([](const Node& node) {
    return pointwise(
        [alpha = node.number("alpha", 1)](const array& x, auto c) { return mx::where(x > c(alpha), x, c(0)); });
  });
  op("Shrink").build([](const Node& node) {
    return pointwise([bias = node.number("bias", 0), lambda = node.number("lambd", 0.5F)](const array& x, auto c) {
      return mx::where(x < c(-lambda), x + c(bias), mx::where(x > c(lambda), x - c(bias), c(0)));
    });
  });
  op("HardSigmoid").build([](const Node& node) {
    return pointwise([alpha = node.number("alpha", 0.2F), beta = node.number("beta", 0.5F)](const array& x, auto c) {
      return mx::clip(x * c(alpha) + c(beta), c(0), c(1));
    });
  });
  op("Clip").opsets(6, 10).build([](const Node& node) {
    constexpr float kLargest = std::numeric_limits<float>::max();
    return [low = node.number("min", -kLargest), high = node.number("max", kLargest)](const Inputs& in) {
      return clip_to(in[0], scalar_like(low, in[0]), scalar_like(high, in[0]));
    };
  });
  op("Clip").opsets(11).lower([](const Inputs& in) { return clip_to(in[0], in.optional(1), in.optional(2)); });
}

}  // namespace

void declare_activations(Registry& op) {
  declare_rectifiers(op);
  op("Elu").build([](const Node& node) { return exponential_unit(1, node.number("alpha", 1), 1); });
  op("Celu").build([](const Node& node) {
    const double alpha = node.number("alpha", 1);
    return exponential_unit(1, alpha, 1 / alpha);
  });
  op("Selu").opsets(6).build([](const Node& node) {
    return exponential_unit(node.number("gamma", 1.05070102F), node.number("alpha", 1.67326319F), 1);
  });
  op("Gelu").build([](const Node& node) {
    return fixed(node.choice("approximate", {"none", "tanh"}) == "tanh" ? Activation::gelu_tanh : Activation::gelu);
  });
  op("HardSwish").lower(fixed(Activation::hard_swish));
  op("Swish").build([](const Node& node) {
    return pointwise([alpha = node.number("alpha", 1)](const array& x, auto c) {
      return x * mx::sigmoid(alpha == 1 ? x : x * c(alpha));
    });
  });
  op("SwiGLU").build([](const Node& node) {
    return [swish = lowering_of("Swish", node)](const Inputs& in) {
      return swish(in).arrays[0] * with_shape(in[1], in[0].shape(), "B");
    };
  });
  // Former operators, which recurrent layers may still name as their activations.
  op("Affine").build([](const Node& node) {
    return pointwise([alpha = node.number("alpha", 1), beta = node.number("beta", 0)](const array& x, auto c) {
      return x * c(alpha) + c(beta);
    });
  });
  op("ScaledTanh").build([](const Node& node) {
    return pointwise([alpha = node.number("alpha", 1), beta = node.number("beta", 1)](const array& x, auto c) {
      return c(alpha) * mx::tanh(x * c(beta));
    });
  });
  op("Softplus").lower(pointwise([](const array& x, auto) { return softplus(x); }));
  op("Softsign").lower(pointwise([](const array& x, auto c) { return x / (c(1) + mx::abs(x)); }));
  op("Mish").lower(pointwise([](const array& x, auto) { return x * mx::tanh(softplus(x)); }));
  op("Softmax").build(along_axis(fused::softmax));
  op("LogSoftmax").build(along_axis(fused::log_softmax));
  op("Hardmax").build(along_axis(hardmax));
}

}  // namespace ortmlx::ops
