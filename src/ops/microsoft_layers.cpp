// ONNX Runtime's fused layers, in terms of the operations that our own passes fuse again.
#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/statistics.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

array plus(const array& x, const Value& term) {
  return term ? with_shape(x + *term, x.shape(), "a sum with a bias or skip") : x;
}

// Some operators define a rounding after each stage. The casts keep the passes from fusing those away.
array rounded(const array& wide, const array& like) { return mx::astype(wide, like.dtype()); }
array gated(const array& x, const array& z) {
  const array one = scalar_like(1, widened(z));
  return x * rounded(one / (one + mx::exp(-widened(z))), x);
}

void declare_elementary(Registry& op) {
  op("Gelu", kMicrosoft).lower([](const Inputs& in) { return fused::activate(in[0], Activation::gelu); });
  op("BiasGelu", kMicrosoft).lower([](const Inputs& in) {
    return fused::activate(plus(in[0], in[1]), Activation::gelu);
  });
  op("FastGelu", kMicrosoft).lower([](const Inputs& in) {
    return fused::activate(plus(in[0], in.optional(1)), Activation::gelu_tanh);
  });
  op("BiasSplitGelu", kMicrosoft).lower([](const Inputs& in) {
    const array x = plus(with_rank(in[0], 3, "X"), in[1]);
    if (x.shape(2) % 2 != 0) reject("the width must be even");
    const int half = x.shape(2) / 2;
    return slice_axis(x, 2, 0, half) * fused::activate(slice_axis(x, 2, half, x.shape(2)), Activation::gelu);
  });
  op("QuickGelu", kMicrosoft).build([](const Node& node) {
    return [alpha = node.number("alpha", 1.702F)](const Inputs& in) {
      return gated(in[0], scalar_like(alpha, in[0]) * in[0]);
    };
  });
  op("ScaledSiLU", kMicrosoft).build([](const Node& node) {
    return [alpha = node.number("alpha", 1)](const Inputs& in) {
      const array scale =
          in.has(1) ? mx::astype(with_rank(in[1], 0, "the scale"), mx::float32) : scalar(alpha, mx::float32);
      const array z = rounded(widened(in[0]) * scale, in[0]);
      return gated(z, z);
    };
  });
  op("BiasAdd", kMicrosoft).lower([](const Inputs& in) {
    const array& x = with_rank(in[0], 3, "X");
    return rounded(widened(x) + widened(with_shape(in[1], {x.shape(2)}, "the bias")), x) +
           with_shape(in[2], x.shape(), "the skip");
  });
  op("IsAllFinite", kMicrosoft).build([](const Node& node) {
    return [only_nan = node.flag("isnan_only"), only_infinity = node.flag("isinf_only")](const Inputs& in) {
      if (only_nan && only_infinity) reject("isnan_only and isinf_only cannot both be set");
      array result = scalar(true, mx::bool_);
      for (const array& x : in.all()) {
        const array top = highest(x.dtype());
        if (x.size() > 0)
          result = result && mx::all(only_nan ? mx::logical_not(mx::isnan(x))
                                              : (only_infinity ? mx::abs(x) != top : mx::abs(x) < top));
      }
      return result;
    };
  });
}

array last_axis_norm(const array& x, const array& scale, const Value& bias, double epsilon, bool centered) {
  return fused::norm(x, to_axis(-1, x), scale, bias, epsilon, centered);
}

Build skip_norm(bool centered) {
  return [centered](const Node& node) {
    if (node.has_output(1) || node.has_output(2)) reject("the statistics of training are not implemented");
    return [centered, epsilon = node.number("epsilon", 1e-12F)](const Inputs& in) {
      const array sum = plus(plus(in[0], in.optional(centered ? 4 : 3)), in[1]);
      return Arrays{last_axis_norm(sum, in[2], centered ? in.optional(3) : std::nullopt, epsilon, centered), sum, sum,
                    sum};
    };
  };
}

Lowering embed_norm(const Node& node) {
  return [epsilon = node.number("epsilon", 1e-12F)](const Inputs& in) {
    const array& ids = with_rank(in[0], 2, "input_ids");
    const auto embedded = [&](size_t table, const array& rows) { return rows_at(in[table], rows, in); };
    array wide = plus(widened(embedded(2, ids)), widened(embedded(3, in.has(8) ? in[8] : positions(ids.shape(1)))));
    if (in.has(1)) wide = plus(wide, widened(embedded(4, in[1])));
    const array sum = rounded(wide, in[2]);
    const array lengths =
        in.has(7)
            ? mx::sum(mx::astype(with_shape(in[7], ids.shape(), "the mask") == scalar_like(1, in[7]), mx::int32), 1)
            : filled({ids.shape(0)}, 0, mx::int32);
    return Arrays{last_axis_norm(sum, in[5], in[6], epsilon, /*centered=*/true), lengths, sum};
  };
}

Lowering group_norm(const Node& node) {
  Node standard = node;
  standard.attributes["num_groups"] = node.get<int64_t>("groups");
  return [normalise = lowering_of("GroupNormalization", standard), is_channels_last = node.flag("channels_last", true),
          activation = node.flag("activation") ? Activation::silu : Activation::none](const Inputs& in) {
    const auto channels_second = [&](const array& x) { return is_channels_last ? mx::moveaxis(x, 3, 1) : x; };
    const auto restored = [&](const array& x) { return is_channels_last ? mx::moveaxis(x, 1, 3) : x; };
    array sum = channels_second(with_rank(in[0], 4, "X"));
    if (in.has(3)) sum = plus(sum, in[3].ndim() == 2 ? mx::expand_dims(in[3], {2, 3}) : channels_second(in[3]));
    if (in.has(4)) sum = plus(sum, mx::expand_dims(in[4], {1, 2}));
    const array y = normalise(in.with({widened(sum), in[1], in[2]})).arrays[0];
    return Arrays{restored(rounded(fused::activate(y, activation), sum)), restored(sum)};
  };
}

// The activation that a fused node names, with `parameters` in the order of that operator's.
std::function<array(const Inputs&, const array&)> named_activation(const Node& node,
                                                                   const std::vector<float>& parameters) {
  const std::string name =
      node.choice("activation", {"", "Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Clip", "Elu",
                                 "Softplus", "Softsign", "ThresholdedRelu", "ScaledTanh"});
  Node activation;
  if (!parameters.empty()) activation.attributes["alpha"] = parameters[0];
  if (parameters.size() > 1) activation.attributes["beta"] = parameters[1];
  return [parameters, is_clip = name == "Clip", lowering = lowering_of(name.empty() ? "Identity" : name, activation)](
             const Inputs& in, const array& x) {
    std::vector<Value> operands{x};
    for (size_t i = 0; is_clip && i < parameters.size(); ++i) operands.emplace_back(scalar_like(parameters[i], x));
    return lowering(in.with(operands)).arrays[0];
  };
}

Lowering fused_matmul(const Node& node) {
  const auto arranger = [&](const std::string& factor) {
    return [batch = node.flag("transBatch" + factor), matrix = node.flag("trans" + factor)](const array& x) {
      const array moved = batch && x.ndim() > 2 ? mx::moveaxis(x, 0, -2) : x;
      return matrix && x.ndim() > 1 ? mx::swapaxes(moved, -1, -2) : moved;
    };
  };
  return [a = arranger("A"), b = arranger("B"), alpha = node.number("alpha", 1)](const Inputs& in) {
    return fused::product(a(in[0]), b(in[1]), alpha);
  };
}

void declare_fused_products(Registry& op) {
  op("FusedMatMul", kMicrosoft).build(fused_matmul);
  op("GemmFastGelu", kMicrosoft).lower([](const Inputs& in) {
    return fused::activate(plus(fused::product(in[0], in[1]), in.optional(2)), Activation::gelu_tanh);
  });
  op("FusedGemm", kMicrosoft).build([](const Node& node) {
    std::vector<float> parameters;
    for (const char* key : {"activation_alpha", "activation_beta"}) {
      if (const auto value = node.find<float>(key)) parameters.push_back(*value);
    }
    return [gemm = lowering_of("Gemm", node), activate = named_activation(node, parameters)](const Inputs& in) {
      return activate(in, gemm(in).arrays[0]);
    };
  });
  op("FusedConv", kMicrosoft).build([](const Node& node) {
    return [conv = lowering_of("Conv", node), activate = named_activation(node, node.numbers("activation_params"))](
               const Inputs& in) { return activate(in, plus(conv(in).arrays[0], in.optional(3))); };
  });
  op("NhwcConv", kMicrosoft).build([](const Node& node) {
    return [conv = lowering_of("Conv", node)](const Inputs& in) {
      return mx::moveaxis(
          conv(in.with({mx::moveaxis(in[0], -1, 1), mx::moveaxis(in[1], -1, 1), in.optional(2)})).arrays[0], 1, -1);
    };
  });
  op("CDist", kMicrosoft).build([](const Node& node) {
    return [roots = node.choice("metric", {"sqeuclidean", "euclidean"}) == "euclidean"](const Inputs& in) {
      const array squares = fused::squared_distances(with_rank(in[0], 2, "A"), with_rank(in[1], 2, "B"));
      return roots ? mx::sqrt(squares) : squares;
    };
  });
}

}  // namespace

void declare_microsoft_layers(Registry& op) {
  declare_elementary(op);
  declare_fused_products(op);
  op("SkipLayerNormalization", kMicrosoft).build(skip_norm(/*centered=*/true));
  op("SkipSimplifiedLayerNormalization", kMicrosoft).build(skip_norm(/*centered=*/false));
  op("EmbedLayerNormalization", kMicrosoft).build(embed_norm);
  op("GroupNorm", kMicrosoft).build(group_norm);
  op("SkipGroupNorm", kMicrosoft).build(group_norm);
  op("SimplifiedLayerNormalization").build([](const Node& node) {
    if (node.has_output(1)) reject("the statistics of training are not implemented");
    return lowering_of("RMSNormalization", node);
  });
}

}  // namespace ortmlx::ops
