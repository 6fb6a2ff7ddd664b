// Decoder layers that carry a state of fixed size: linear attention, and its gates.
#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/repeat.h"
#include "fused/statistics.h"
#include "ops/arithmetic.h"
#include "ops/attention.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// From [batch, heads, ...] with fewer heads, each of which is shared by neighbours.
array shared_among(const array& x, int heads) {
  if (x.shape(1) == 0 || heads % x.shape(1) != 0) reject(x.shape(1), " heads do not divide ", heads);
  return x.shape(1) == heads ? x : mx::repeat(x, heads / x.shape(1), 1);
}

struct Recurrence {
  explicit Recurrence(const Node& node)
      : rule(node.choice("update_rule", {"gated_delta", "linear", "gated", "delta"})), scale(node.number("scale", 0)) {}

  bool decays() const { return rule.starts_with("gated"); }
  bool corrects() const { return rule.ends_with("delta"); }

  // Of float32 [batch, heads, time, size]: queries, keys, values, then the log decays and the rates that the rule
  // needs. Returns the result, laid out alike, and the state [batch, heads, key size, value size].
  Arrays run(const Arrays& series, const array& first_state) const {
    const int heads = series[2].shape(1);
    const int time = series[2].shape(2);
    Arrays steps;
    for (const array& x : series) {
      if (x.shape(0) != first_state.shape(0) || x.shape(2) != time) reject("the inputs differ in batch or length");
      // A query's rows are the heads that share a state.
      const bool is_query = steps.empty() && x.shape(1) > heads;
      steps.push_back(
          mx::moveaxis(is_query ? split_axis(x, 1, {heads, -1}) : mx::expand_dims(shared_among(x, heads), 2), 3, 0));
    }
    const auto step = [&](const Arrays& now) {
      const array state = decays() ? now[0] * mx::exp(mx::swapaxes(now[4], 2, 3)) : now[0];
      const array value = corrects() ? now.back() * (now[3] - fused::product(now[2], state)) : now[3];
      const array next = with_shape(state + mx::swapaxes(now[2], 2, 3) * value, now[0].shape(), "the new state");
      return Arrays{next, fused::product(now[1], next, scale == 0 ? 1 / std::sqrt(next.shape(2)) : scale)};
    };
    const Arrays results = fused::repeat(time, {first_state}, steps, step).value();
    return {mx::moveaxis(mx::flatten(results[1], 2, 3), 0, 2), results[0]};
  }

  std::string rule;
  double scale;
};

Lowering linear_attention(const Node& node) {
  require_defaults(node, {{"state_window", 0}});
  return [recurrence = Recurrence(node), query_heads = node.count("q_num_heads"),
          heads = node.count("kv_num_heads")](const Inputs& in) {
    const auto as_heads = [&](size_t index, int64_t count) { return widened(split_heads(in[index], count)); };
    const array queries = as_heads(0, query_heads);
    const int depth = queries.shape(3);
    Arrays series{queries, as_heads(1, with_rank(in[1], 3, "the key").shape(2) / std::max(depth, 1)),
                  as_heads(2, heads)};
    if (recurrence.decays()) series.push_back(as_heads(4, heads));
    if (recurrence.corrects()) series.push_back(as_heads(5, with_rank(in[5], 3, "beta").shape(2)));
    const Shape shape{queries.shape(0), heads, depth, series[2].shape(3)};
    const Arrays results = recurrence.run(
        series, in.has(3) ? widened(with_shape(in[3], shape, "past_state")) : filled(shape, 0, queries.dtype()));
    return Arrays{mx::astype(merge_heads(results[0]), in[0].dtype()),
                  mx::astype(results[1], in[in.has(3) ? 3 : 0].dtype())};
  };
}

// As [tokens, heads, size]: queries, keys and values.
Arrays delta_net_heads(const Inputs& in) {
  Arrays heads;
  if (in.has(1)) {
    for (size_t i = 0; i < 3; ++i) heads.push_back(with_rank(mx::flatten(widened(in[i]), 0, -3), 3, "the heads"));
    return heads;
  }
  const Shape state = with_rank(in[6], 4, "initial_state").shape();
  const array rows = mx::flatten(widened(in[0]), 0, -2);
  const int width = to_size((rows.shape(-1) - int64_t{state[1]} * state[2]) / 2);
  for (int i = 0; i < 2; ++i)
    heads.push_back(split_axis(slice_axis(rows, 1, i * width, (i + 1) * width), 1, {-1, state[3]}));
  heads.push_back(split_axis(slice_axis(rows, 1, 2 * width, rows.shape(1)), 1, {state[1], state[2]}));
  return heads;
}

Lowering gated_delta_net(const Node& node) {
  require_defaults(node, {{"state_update_capacity", 0}});
  if (node.has_output(2)) reject("state_update is not implemented");
  return [recurrence = Recurrence(node),
          gate = node.choice("gate_activation", {"none", "softplus", "qwen", "sigmoid", "kda"}),
          squashes = node.choice("beta_activation", {"none", "sigmoid"}) != "none",
          normalises = node.flag("qk_l2_norm"), bound = node.number("gate_lower_bound", -5)](const Inputs& in) {
    Arrays series = delta_net_heads(in);
    const Shape sizes = series[2].shape();
    for (int i = 0; normalises && i < 2; ++i) {
      series[i] =
          series[i] * mx::rsqrt(mx::sum(mx::square(series[i]), 2, /*keepdims=*/true) + scalar_like(1e-12, series[i]));
    }
    const auto per_head = [&](size_t index, int tokens) {
      return mx::reshape(widened(in[index]), {tokens, sizes[1], -1});
    };
    if (recurrence.decays()) {
      array decay = per_head(4, sizes[0]);
      if (gate != "none") decay = decay + per_head(8, 1);
      if (gate == "softplus" || gate == "qwen") decay = -mx::exp(per_head(7, 1)) * softplus(decay);
      if (gate == "sigmoid" || gate == "kda")
        decay = scalar_like(bound, decay) * mx::sigmoid(mx::exp(per_head(7, 1)) * decay);
      series.push_back(decay);
    }
    if (recurrence.corrects()) series.push_back(squashes ? mx::sigmoid(per_head(5, sizes[0])) : per_head(5, sizes[0]));

    const auto run = [&](int first, int batch, int start, int stop) {
      Arrays own;
      for (const array& x : series)
        own.push_back(
            mx::swapaxes(split_axis(slice_axis(x, 0, start, stop), 0, {batch, (stop - start) / batch}), 1, 2));
      const Shape shape{batch, sizes[1], sizes[2], series[1].shape(2)};
      const array state = in.has(6) ? with_shape(slice_axis(in[6], 0, first, first + batch), shape, "initial_state")
                                    : filled(shape, 0, mx::float32);
      const Arrays results = recurrence.run(own, mx::swapaxes(state, 2, 3));
      return Arrays{mx::flatten(mx::swapaxes(results[0], 1, 2), 0, 1), mx::swapaxes(results[1], 2, 3)};
    };
    const int leading = rank_of(in[0]) - (in.has(1) ? 2 : 1);
    const int batch = in.has(3) ? 1 : (leading == 2 ? in[0].shape(0) : with_rank(in[6], 4, "initial_state").shape(0));
    if (batch == 0) reject("the batch is empty");
    Arrays results = !in.has(3)
                         ? run(0, batch, 0, sizes[0])
                         : for_each_sequence(sequence_starts(in, 3, sizes[0]), [&](int sequence, int start, int stop) {
                             return run(sequence, 1, start, stop);
                           });
    results[0] =
        mx::astype(split_axis(results[0], 0, {in[0].shape().begin(), in[0].shape().begin() + leading}), in[0].dtype());
    return results;
  };
}

void declare_gates(Registry& op) {
  op("LinearAttentionGate", kMicrosoft).lower([](const Inputs& in) {
    const Shape heads{with_rank(in[0], 3, "a").shape(2)};
    const array decay =
        with_shape(in[2], heads, "decay_scale") * softplus(widened(in[0]) + with_shape(in[1], heads, "dt_bias"));
    Arrays results{mx::astype(decay, in[0].dtype())};
    if (in.has(3)) results.push_back(mx::sigmoid(with_shape(in[3], in[0].shape(), "b")));
    return results;
  });
  op("GatedRMSNorm", kMicrosoft).build([](const Node& node) {
    return [epsilon = node.number("epsilon", 1e-5F),
            is_sigmoid = node.choice("activation", {"silu", "swish", "sigmoid"}) == "sigmoid"](const Inputs& in) {
      const array groups = split_axis(widened(in[0]), -1, {-1, with_rank(in[1], 1, "the scale").shape(0)});
      const array y = fused::norm(groups, rank_of(in[0]), widened(in[1]), std::nullopt, epsilon, /*centered=*/false);
      const array gate = widened(with_shape(in[2], in[0].shape(), "the gate"));
      return mx::astype(mx::flatten(y, -2) * (is_sigmoid ? mx::sigmoid(gate) : fused::activate(gate, Activation::silu)),
                        in[0].dtype());
    };
  });
  op("GatedAdd", kMicrosoft).lower([](const Inputs& in) {
    Shape column = in[0].shape();
    column[to_axis(-1, in[0])] = 1;
    const array gate = in.has(3) ? mx::sigmoid(fused::product(in[2], in[3])) : in[2];
    return in[0] + with_shape(in[1], in[0].shape(), "Y") * with_shape(gate, column, "the gate");
  });
}

}  // namespace

void declare_linear_attention(Registry& op) {
  for (const char* domain : {"", kMicrosoft}) op("LinearAttention", domain).build(linear_attention);
  op("GatedDeltaNet", kMicrosoft).host_inputs({3}).build(gated_delta_net);
  declare_gates(op);
}

}  // namespace ortmlx::ops
