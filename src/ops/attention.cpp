#include "ops/attention.h"

#include "fused/attention.h"
#include "fused/pointwise.h"
#include "fused/statistics.h"
#include "fused/window.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

array integer(int64_t value) { return scalar(value, mx::int64); }

Lowering standard_attention(const Node& node) {
  const int64_t mode = node.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) reject("attribute 'qk_matmul_output_mode' is ", mode);
  return [mode, query_heads = node.integer("q_num_heads", 0), key_heads = node.integer("kv_num_heads", 0),
          scale = node.number("scale", 0), softcap = node.number("softcap", 0),
          left = node.integer("left_window_size", -1),
          right = node.flag("is_causal") ? 0 : node.integer("right_window_size", -1),
          wants_scores = node.has_output(3)](const Inputs& in) {
    const auto heads = [&](size_t index, int64_t count) {
      return in[0].ndim() == 3 ? split_heads(in[index], count) : in[index];
    };
    const array queries = heads(0, query_heads);
    const array keys = after_past(in.optional(4), heads(1, key_heads));
    const array values = after_past(in.optional(5), heads(2, key_heads));
    Attending attending(queries, keys, values, scale, softcap);
    if (in.has(3)) {
      const array& mask = in[3];
      const array padded =
          mask.ndim() == 0
              ? mask
              : pad_axis(mask, rank_of(mask) - 1, 0, std::max(keys.shape(2) - mask.shape(-1), 0), lowest(mask.dtype()));
      mask.dtype() == mx::bool_ ? attending.allow(padded) : attending.add_bias(padded);
    }
    array offset = integer(in.has(4) ? in[4].shape(2) : 0);
    if (in.has(6)) {
      const array lengths = mx::reshape(in[6], {queries.shape(0), 1, 1, 1});
      attending.allow(positions(keys.shape(2)) < lengths);
      if (!in.has(4)) offset = lengths - integer(queries.shape(2));
    }
    if (left >= 0) attending.allow(attending.distances(offset) <= integer(left));
    if (right >= 0) attending.allow(attending.distances(offset) >= integer(-right));
    Arrays outputs{in[0].ndim() == 3 ? merge_heads(attending.result()) : attending.result(), keys, values};
    if (wants_scores)
      outputs.push_back(mx::astype(attending.scores(static_cast<Attending::Stage>(mode)), queries.dtype()));
    return outputs;
  };
}

Lowering rotary_embedding(const Node& node) {
  return [interleaved = node.flag("interleaved"), heads = node.integer("num_heads", 0),
          rotated = node.integer("rotary_embedding_dim", 0)](const Inputs& in) {
    const array x = in[0].ndim() == 3 ? split_heads(in[0], heads) : with_rank(in[0], 4, "X");
    const auto angles = [&](const array& cache) {
      const array rows = in.has(3) ? mx::take(with_rank(cache, 2, "a cache"),
                                              fused::checked_indices(in[3], cache.shape(0), in.node()), 0)
                                   : cache;
      return slice_axis(with_rank(rows, 3, "the angles"), 2, 0, to_size(rotated == 0 ? x.shape(3) : rotated) / 2);
    };
    const array y = rotate(x, angles(in[1]), angles(in[2]), interleaved);
    return in[0].ndim() == 3 ? merge_heads(y) : y;
  };
}

Lowering linear_attention(const Node& node) {
  const std::string rule = node.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  return [decays = rule.starts_with("gated"), corrects = rule.ends_with("delta"),
          query_heads = node.count("q_num_heads"), heads = node.count("kv_num_heads"),
          scale = node.number("scale", 0)](const Inputs& in) {
    // [batch, heads, time, size], where a query's size is [heads that share a state, depth].
    const array keys = widened(split_heads(in[1], heads));
    const array values = widened(split_heads(in[2], heads));
    const array queries = mx::swapaxes(mx::unflatten(widened(split_heads(in[0], query_heads)), 1, {heads, -1}), 2, 3);
    const Shape shape{keys.shape(0), heads, keys.shape(3), values.shape(3)};
    array state = in.has(3) ? widened(with_shape(in[3], shape, "past_state")) : filled(shape, 0, keys.dtype());
    const Value fades = decays ? Value(mx::exp(widened(split_heads(in[4], heads)))) : std::nullopt;
    const Value rates = corrects ? Value(widened(split_heads(in[5], in[5].shape(-1)))) : std::nullopt;
    Arrays outputs;
    for (int time = 0; time < keys.shape(2); ++time) {
      const auto now = [&](const array& x) { return slice_axis(x, 2, time, time + 1); };
      if (fades) state = state * mx::swapaxes(now(*fades), 2, 3);
      const array value = rates ? now(*rates) * (now(values) - fused::product(now(keys), state)) : now(values);
      state = state + mx::swapaxes(now(keys), 2, 3) * value;
      outputs.push_back(
          fused::product(mx::squeeze(now(queries), 2), state, scale == 0 ? 1 / std::sqrt(keys.shape(3)) : scale));
    }
    const array y =
        outputs.empty() ? filled({shape[0], 0, query_heads, shape[3]}, 0, keys.dtype()) : mx::stack(outputs, 1);
    return Arrays{mx::astype(mx::flatten(y, 2), in[0].dtype()), mx::astype(state, in[in.has(3) ? 3 : 0].dtype())};
  };
}

Lowering causal_conv(const Node& node) {
  return [activates = node.choice("activation", {"none", "silu", "swish"}) != "none"](const Inputs& in) {
    const array& x = with_rank(in[0], 3, "the input");
    const int channels = x.shape(1);
    const int taps = with_rank(in[1], 3, "the weight").shape(2);
    const Shape carried{x.shape(0), channels, to_size(taps - 1)};
    const array joined =
        mx::concatenate({in.has(3) ? with_shape(in[3], carried, "past_state") : filled(carried, 0, x.dtype()), x}, 2);
    const Value bias = in.has(2) ? Value(with_shape(in[2], {channels}, "the bias")) : std::nullopt;
    const array y = fused::conv(joined, with_shape(in[1], {channels, 1, taps}, "the weight"), bias,
                                {{taps}, {1}, {1}, {0}, {0}, {x.shape(2)}}, channels);
    return Arrays{fused::activate(y, activates ? Activation::silu : Activation::none),
                  slice_axis(joined, 2, x.shape(2), joined.shape(2))};
  };
}

}  // namespace

array split_heads(const array& x, int64_t heads) {
  const int width = with_rank(x, 3, "a tensor of several heads").shape(2);
  if (heads < 1 || width % heads != 0) reject(heads, " heads do not divide ", width, " elements");
  return mx::swapaxes(mx::reshape(x, {x.shape(0), x.shape(1), to_size(heads), static_cast<int>(width / heads)}), 1, 2);
}

array merge_heads(const array& x) { return mx::flatten(mx::swapaxes(x, 1, 2), 2); }

array after_past(const Value& past, const array& x) {
  return past ? mx::concatenate({with_rank(*past, 4, "the past"), x}, 2) : x;
}

Attending::Attending(array queries, array keys, array values, double scale, double softcap)
    : queries_(std::move(queries)),
      keys_(std::move(keys)),
      values_(std::move(values)),
      scale_(scale),
      softcap_(softcap) {
  const Shape& sizes = with_rank(queries_, 4, "the queries").shape();
  const int heads = with_rank(keys_, 4, "the keys").shape(1);
  with_shape(keys_, {sizes[0], heads, keys_.shape(2), sizes[3]}, "the keys");
  with_shape(values_, {sizes[0], heads, keys_.shape(2), with_rank(values_, 4, "the values").shape(3)}, "the values");
  if (heads == 0 || sizes[1] % heads != 0)
    reject(heads, " heads of keys do not divide ", sizes[1], " heads of queries");
  if (scale_ == 0) scale_ = 1 / std::sqrt(std::max(sizes[3], 1));
}

Shape Attending::score_shape() const {
  return {queries_.shape(0), queries_.shape(1), queries_.shape(2), keys_.shape(2)};
}

void Attending::add_bias(const array& bias) {
  if (mx::broadcast_shapes(bias.shape(), score_shape()) != score_shape())
    reject("a mask does not broadcast to ", bracketed(score_shape()));
  const array term = mx::astype(bias, queries_.dtype());
  bias_ = bias_ ? *bias_ + term : term;
}

void Attending::allow(const array& allowed) {
  add_bias(mx::where(allowed, scalar_like(0, queries_), lowest(queries_.dtype())));
}

array Attending::distances(const array& offset) const {
  return positions(queries_.shape(2), 1) + offset - positions(keys_.shape(2));
}

// As [batch, heads of keys, heads of queries for each, ...].
array Attending::shared(const array& x) const {
  const int group = queries_.shape(1) / keys_.shape(1);
  if (group == 1) return x;
  const Shape shape{x.shape(0), keys_.shape(1), group, x.shape(2), x.shape(3)};
  return x.shape(1) == keys_.shape(1) ? mx::broadcast_to(mx::expand_dims(x, 2), shape) : mx::reshape(x, shape);
}

array Attending::scores(Stage stage) const {
  array x = mx::reshape(fused::product(shared(widened(queries_)), mx::swapaxes(shared(widened(keys_)), -1, -2), scale_),
                        score_shape());
  if (stage >= Stage::capped && softcap_ > 0) x = mx::tanh(x / scalar_like(softcap_, x)) * scalar_like(softcap_, x);
  if (stage >= Stage::biased && bias_) x = x + widened(*bias_);
  if (stage < Stage::weights || x.size() == 0) return x;
  const array is_blind = mx::max(x, 3, /*keepdims=*/true) == lowest(x.dtype());
  return mx::where(is_blind, scalar_like(0, x), fused::softmax(x, 3));
}

array Attending::result() const {
  Shape shape = score_shape();
  const bool is_empty = element_count(shape) == 0 || queries_.size() == 0 || values_.size() == 0;
  shape.back() = values_.shape(3);
  if (is_empty || softcap_ > 0 || values_.dtype() != queries_.dtype()) {
    const array weights = mx::astype(scores(Stage::weights), values_.dtype());
    return mx::astype(mx::reshape(fused::product(shared(weights), shared(values_)), shape), queries_.dtype());
  }
  Arrays inputs{shared(queries_), shared(keys_), shared(values_)};
  if (bias_) inputs.push_back(shared(mx::broadcast_to(*bias_, score_shape())));
  Shape grouped = inputs[0].shape();
  grouped.back() = shape.back();
  array y = mx::reshape(fused::make(fused::Attention{scale_, false}, grouped, std::move(inputs)), shape);
  if (!bias_) return y;
  // The kernel could zero these rows too, but would also hide a NaN among the inputs.
  const array is_blind = mx::max(mx::atleast_1d(*bias_), -1, /*keepdims=*/true) == lowest(y.dtype());
  return mx::where(is_blind, scalar_like(0, y), y);
}

array rotate(const array& heads, const array& cosines, const array& sines, bool interleaved) {
  const int pairs = cosines.shape(2);
  if (2 * int64_t{pairs} > heads.shape(3) || sines.shape() != cosines.shape())
    reject("the angles do not fit the heads");
  const int side = interleaved ? 4 : 3;
  const array x =
      mx::unflatten(widened(slice_axis(heads, 3, 0, 2 * pairs)), 3, interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const auto spread = [&](const array& angles) { return mx::expand_dims(widened(angles), {1, side}); };
  const array signs = table(std::array{-1, 1}, interleaved ? Shape{2} : Shape{2, 1}, x.dtype());
  const array y =
      with_shape(x * spread(cosines) + mx::flip(x, side) * signs * spread(sines), x.shape(), "the rotated heads");
  const array rotated = mx::astype(mx::flatten(y, 3), heads.dtype());
  return 2 * pairs == heads.shape(3) ? rotated
                                     : mx::concatenate({rotated, slice_axis(heads, 3, 2 * pairs, heads.shape(3))}, 3);
}

void declare_attention(Registry& op) {
  op("Attention").build(standard_attention);
  op("RotaryEmbedding").build(rotary_embedding);
  op("LinearAttention").build(linear_attention);
  op("CausalConvWithState").build(causal_conv);
}

}  // namespace ortmlx::ops
