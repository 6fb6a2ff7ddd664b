// Mixtures of experts. A few tokens fetch the weights of their own experts; many pass through every expert.
#include <bit>

#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/ranking.h"
#include "fused/statistics.h"
#include "ops/block_quantization.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

// One expert's entry of an input that has one for each.
using Select = std::function<array(const array&)>;

class Mixture {
 public:
  explicit Mixture(const Node& node)
      : is_quantized_(node.op == "QMoE"),
        chosen_(node.count("k", 1)),
        block_(node.integer("block_size", 0)),
        fusion_(node.integer("swiglu_fusion", 0)),
        activation_(node.choice("activation_type", {"relu", "gelu", "silu", "swiglu", "identity", "relu2", "geglu"})),
        alpha_(node.number("activation_alpha", 1)),
        beta_(node.number("activation_beta", 0)),
        limit_(node.number("swiglu_limit", INFINITY)),
        limits_result_(node.flag("swiglu_limit_after_activation")),
        normalises_(node.flag("normalize_routing_weights")),
        allows_bytes_(node.integer("accuracy_level", 0) == 4) {
    node.choice("quant_type", {"int"});
    if (node.flag("use_sparse_mixer")) reject("the sparse mixer is not implemented");
    if (node.integer("weights_prepacked", 0) == 1) reject("weights packed for another provider are not implemented");
    for (int layer = 0; layer < 3; ++layer) {
      bits_[layer] = node.count(text("fc", layer + 1, "_expert_weight_bits"), node.count("expert_weight_bits", 4));
      if (bits_[layer] == 1 || 8 % bits_[layer] != 0) reject("codes of ", bits_[layer], " bits are not implemented");
    }
  }

  Outputs operator()(const Inputs& in) const {
    const array x = mx::flatten(in[0], 0, -2);
    const int tokens = with_rank(x, 2, "the input, as rows,").shape(0);
    const int experts = with_rank(in[2], 3, "the experts' weights").shape(0);
    if (chosen_ > experts) reject("k is ", chosen_, ", but there are ", experts, " experts");
    if (x.size() == 0) return in[0];
    const array logits = widened(with_shape(in[1], {tokens, experts}, "router_probs"));
    const array best = fused::top_positions(logits, chosen_, /*largest=*/true);
    array shares = mx::take_along_axis(
        in.has(14) ? widened(with_shape(in[14], logits.shape(), "router_weights")) : fused::softmax(logits, 1), best,
        1);
    if (normalises_ || (is_quantized_ && !in.has(14))) shares = shares / mx::sum(shares, 1, /*keepdims=*/true);

    const auto checked = [&](const array& all) {
      if (all.ndim() == 0 || all.shape(0) != experts)
        reject("an input must have an entry for each of ", experts, " experts");
      return all;
    };
    Arrays sums;
    if (int64_t{tokens} * chosen_ < experts) {
      for (int token = 0; token < tokens; ++token) {
        array& sum = sums.emplace_back(scalar_like(0, shares));
        for (int slot = 0; slot < chosen_; ++slot) {
          const auto own = [&](const array& all) { return pick(pick(all, 0, token), 0, slot); };
          const Select select = [&](const array& all) { return mx::take(checked(all), own(best), 0); };
          sum = sum + own(shares) * widened(expert(slice_axis(x, 0, token, token + 1), in, select));
        }
      }
    } else {
      array& sum = sums.emplace_back(scalar_like(0, shares));
      for (int number = 0; number < experts; ++number) {
        const array share =
            mx::sum(mx::where(best == scalar_like(number, best), shares, scalar_like(0, shares)), 1, /*keepdims=*/true);
        const array y = widened(expert(x, in, [&](const array& all) { return pick(checked(all), 0, number); }));
        sum = mx::where(share == scalar_like(0, share), sum, sum + share * y);
      }
    }
    return mx::reshape(mx::astype(mx::concatenate(sums, 0), x.dtype()), in[0].shape());
  }

 private:
  size_t first_input(int layer) const { return 2 + layer * (is_quantized_ ? 3 : 2); }

  array quantized(int layer, int depth, const Inputs& in, const Select& select) const {
    const array codes = with_rank(select(in[first_input(layer)]), 2, "an expert's weights");
    const array scales = mx::astype(select(in[first_input(layer) + 1]), in[0].dtype());
    const int columns = codes.shape(0);
    Value zeros = in.has(11 + layer) ? Value(select(in[11 + layer])) : std::nullopt;
    if (scales.ndim() == 2 && scales.shape(1) > 1) {
      if (block_ < 16 || !std::has_single_bit<uint64_t>(block_)) reject("block_size is not a power of two from 16 on");
      return quantized_factor({bits_[layer], to_size(block_), depth, allows_bytes_}, columns, codes, scales, zeros);
    }
    // One scale for a whole column serves each of its blocks.
    const int block = std::clamp(depth & -depth, 16, 256);
    const int blocks = ceil_div(depth, block);
    const auto repeated = [&](const array& x) {
      return mx::broadcast_to(mx::reshape(x, {columns, 1}), {columns, blocks});
    };
    if (zeros)
      zeros = repeated(mx::astype(slice_axis(fused::unpack_codes(mx::flatten(*zeros), bits_[layer]), 0, 0, columns),
                                  scales.dtype()));
    const array padded =
        pad_axis(codes, 1, 0, (int64_t{blocks} * block - depth) * bits_[layer] / 8, scalar_like(0, codes));
    return quantized_factor({bits_[layer], block, depth, false}, columns, padded, repeated(scales), zeros);
  }

  array dense(int layer, const array& x, const Inputs& in, const Select& select) const {
    const array factor =
        is_quantized_ ? quantized(layer, x.shape(1), in, select) : mx::transpose(select(in[first_input(layer)]));
    const array y = fused::product(x, with_rank(factor, 2, "an expert's weights"));
    const size_t bias = first_input(layer + 1) - 1;
    return in.has(bias) ? y + with_shape(select(in[bias]), {y.shape(1)}, "an expert's bias") : y;
  }

  array expert(const array& x, const Inputs& in, const Select& select) const {
    array gate = widened(dense(0, x, in, select));
    Value up = in.has(first_input(2)) ? Value(widened(dense(2, x, in, select))) : std::nullopt;
    if (activation_.ends_with("glu") && !up) {
      const int side = fusion_ == 2 ? 1 : 2;
      const array both = split_axis(gate, 1, side == 1 ? Shape{2, -1} : Shape{-1, 2});
      gate = pick(both, side, 0);
      up = pick(both, side, 1);
    }
    return dense(1, mx::astype(activated(gate, up), x.dtype()), in, select);
  }

  array activated(const array& gate, const Value& up) const {
    const auto c = [&](double value) { return scalar_like(value, gate); };
    if (activation_ == "swiglu") {
      const array g = limits_result_ ? gate : mx::minimum(gate, c(limit_));
      const array y = g * mx::sigmoid(c(alpha_) * g);
      return (limits_result_ ? mx::minimum(y, c(limit_)) : y) * (mx::clip(*up, c(-limit_), c(limit_)) + c(beta_));
    }
    const Activation kind = activation_.starts_with("relu") ? Activation::relu
                            : activation_.starts_with("ge") ? Activation::gelu_tanh
                            : activation_ == "silu"         ? Activation::silu
                                                            : Activation::none;
    const array y = activation_ == "relu2" ? mx::square(fused::activate(gate, kind)) : fused::activate(gate, kind);
    return up ? y * *up : y;
  }

  bool is_quantized_;
  int chosen_;
  int64_t block_, fusion_;
  std::string activation_;
  double alpha_, beta_, limit_;
  bool limits_result_, normalises_, allows_bytes_;
  std::array<int, 3> bits_{};
};

void require_unpacked(const Node& node) {
  if (node.integer("weights_prepacked", -1) == 0) return;
  throw Refusal("its weights may be packed for the CUDA provider",
                "If they are not, set its attribute weights_prepacked to 0");
}

}  // namespace

void declare_experts(Registry& op) {
  const auto build = [](const Node& node) { return Mixture(node); };
  op("MoE", kMicrosoft).build(build);
  op("QMoE", kMicrosoft).on_a_gpu(require_unpacked).build(build);
}

}  // namespace ortmlx::ops
