// Depthwise convolutions over time, which carry the last inputs as their state.
#include "fused/pointwise.h"
#include "fused/window.h"
#include "ops/attention.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

struct CausalConv {
  explicit CausalConv(const Node& node)
      : dilation(node.count("dilation", 1)),
        activation(node.choice("activation", {"none", "silu", "swish"}) == "none" ? Activation::none
                                                                                  : Activation::silu) {
    require_defaults(node, {{"ndim", 1},
                            {"state_window", 0},
                            {"state_update_capacity", 0},
                            {"state_length", 0},
                            {"input_channels", 0},
                            {"input_channel_offset", 0},
                            {"state_channels_last", -1}});
    if (node.has_output(2)) reject("state_update is not implemented");
  }

  // The input and the state are [batch, channels, time].
  Arrays run(const array& x, const array& weights, const Value& bias, const Value& state) const {
    const int channels = with_rank(x, 3, "the input").shape(1);
    const int taps = with_rank(weights, 3, "the weight").shape(2);
    const Shape carried{x.shape(0), channels, to_size(int64_t{taps - 1} * dilation)};
    const array joined =
        mx::concatenate({state ? with_shape(*state, carried, "the state") : filled(carried, 0, x.dtype()), x}, 2);
    if (bias) with_shape(*bias, {channels}, "the bias");
    const array y = fused::conv(joined, with_shape(weights, {channels, 1, taps}, "the weight"), bias,
                                {{taps}, {1}, {dilation}, {0}, {0}, {x.shape(2)}}, channels);
    return {fused::activate(y, activation), slice_axis(joined, 2, x.shape(2), joined.shape(2))};
  }

  int dilation;
  Activation activation;
};

Lowering causal_conv(const Node& node) {
  return [conv = CausalConv(node), is_channels_last = node.flag("channels_last")](const Inputs& in) {
    if (!is_channels_last) return conv.run(in[0], in[1], in.optional(2), in.optional(3));
    const auto channels_first = [](const array& x) { return mx::swapaxes(mx::flatten(x, 2), 1, 2); };
    Arrays results =
        conv.run(channels_first(in[0]), in[1], in.optional(2), in.has(3) ? Value(channels_first(in[3])) : std::nullopt);
    for (array& y : results) y = split_axis(mx::swapaxes(y, 1, 2), 2, {in[0].shape().begin() + 2, in[0].shape().end()});
    return results;
  };
}

Lowering packed_causal_conv(const Node& node) {
  if (node.has_input(6)) reject("kernel_delta is not implemented");
  return [conv = CausalConv(node)](const Inputs& in) {
    return for_each_sequence(
        sequence_starts(in, 2, with_rank(in[0], 2, "the input").shape(0)), [&](int sequence, int start, int stop) {
          const array x = mx::expand_dims(mx::transpose(slice_axis(in[0], 0, start, stop)), 0);
          const Arrays results = conv.run(x, in[1], in.optional(3),
                                          slice_axis(with_rank(in[4], 3, "initial_state"), 0, sequence, sequence + 1));
          return Arrays{mx::transpose(mx::squeeze(results[0], 0)), results[1]};
        });
  };
}

}  // namespace

void declare_causal_convolutions(Registry& op) {
  for (const char* domain : {"", kMicrosoft}) op("CausalConvWithState", domain).build(causal_conv);
  op("VarlenCausalConvWithState", kMicrosoft).host_inputs({2}).build(packed_causal_conv);
}

}  // namespace ortmlx::ops
