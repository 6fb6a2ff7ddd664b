#include "ops/attention.h"

#include "fused/attention.h"
#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/statistics.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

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
      return first_angles(with_rank(in.has(3) ? rows_at(cache, in[3], in) : cache, 3, "the angles"),
                          to_size(rotated == 0 ? x.shape(3) : rotated) / 2);
    };
    const array y = rotate(x, angles(in[1]), angles(in[2]), interleaved);
    return in[0].ndim() == 3 ? merge_heads(y) : y;
  };
}

}  // namespace

array first_angles(const array& angles, int pairs) {
  if (angles.shape(-1) < pairs) reject("there are angles for ", angles.shape(-1), " pairs, not ", pairs);
  return slice_axis(angles, rank_of(angles) - 1, 0, pairs);
}

array split_heads(const array& x, int64_t heads) {
  const int width = with_rank(x, 3, "a tensor of several heads").shape(2);
  if (heads < 1 || width % heads != 0) reject(heads, " heads do not divide ", width, " elements");
  return mx::swapaxes(mx::reshape(x, {x.shape(0), x.shape(1), to_size(heads), static_cast<int>(width / heads)}), 1, 2);
}

array merge_heads(const array& x) { return mx::flatten(mx::swapaxes(x, 1, 2), 2); }

array after_past(const Value& past, const array& x) {
  return past ? mx::concatenate({with_rank(*past, 4, "the past"), x}, 2) : x;
}

Arrays for_each_sequence(const std::vector<int>& starts,
                         const std::function<Arrays(int sequence, int start, int stop)>& layer) {
  std::array<Arrays, 2> parts;
  for (int sequence = 0; sequence + 1 < std::ssize(starts); ++sequence) {
    const Arrays results = layer(sequence, starts[sequence], starts[sequence + 1]);
    for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(results[i]);
  }
  return {mx::concatenate(parts[0], 0), mx::concatenate(parts[1], 0)};
}

std::vector<int> sequence_starts(const Inputs& in, size_t index, int tokens) {
  const std::vector<int64_t> starts = in.integers(index);
  if (starts.size() < 2 || starts.front() != 0 || starts.back() != tokens || !std::ranges::is_sorted(starts)) {
    reject("the cumulative lengths ", bracketed(starts), " do not rise from 0 to ", tokens);
  }
  return {starts.begin(), starts.end()};
}

Attending::Attending(array queries, array keys, array values, double scale, double softcap)
    : queries_(std::move(queries)),
      keys_(std::move(keys)),
      values_(std::move(values)),
      scale_(scale),
      softcap_(softcap) {
  const Shape sizes = with_rank(queries_, 4, "the queries").shape();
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
      split_axis(widened(slice_axis(heads, 3, 0, 2 * pairs)), 3, interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const auto spread = [&](const array& angles) { return mx::expand_dims(widened(angles), {1, side}); };
  const array signs = table(std::array{-1, 1}, interleaved ? Shape{2} : Shape{2, 1}, x.dtype());
  const array y =
      with_shape(x * spread(cosines) + mx::flip(x, side) * signs * spread(sines), x.shape(), "the rotated heads");
  const array rotated = mx::astype(mx::flatten(y, 3), heads.dtype());
  return 2 * pairs == heads.shape(3) ? rotated
                                     : mx::concatenate({rotated, slice_axis(heads, 3, 2 * pairs, heads.shape(3))}, 3);
}

void declare_attention(Registry& op) {
  op("Attention").extends({{4, 1}, {5, 2}}).build(standard_attention);
  op("RotaryEmbedding").build(rotary_embedding);
}

}  // namespace ortmlx::ops
