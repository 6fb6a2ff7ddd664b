// The attention operators that ONNX Runtime's transformer optimiser emits.
#include "fused/pointwise.h"
#include "fused/product.h"
#include "ops/attention.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

struct Settings {
  explicit Settings(const Node& node)
      : heads(node.count("num_heads")),
        scale(node.number("scale", 0)),
        masked(node.number("mask_filter_value", -10000)),
        is_causal(node.flag("unidirectional")) {}

  // Lengths, then optionally starts, or offsets that add nothing; or 1 for each key that counts, optionally for each
  // query too.
  static array kept_keys(const array& mask, int batch, int keys) {
    if (mask.ndim() == 2 || mask.ndim() == 3) {
      return mx::expand_dims(mask > scalar_like(0, mask), mask.ndim() == 2 ? Axes{1, 2} : Axes{1});
    }
    if (mask.ndim() != 1 || (mask.shape(0) != batch && mask.shape(0) != 2 * batch && mask.shape(0) != 3LL * batch + 2))
      reject("a mask of this shape is not implemented");
    const auto bound = [&](int first) {
      return mx::reshape(slice_axis(mask, 0, first, first + batch), {batch, 1, 1, 1});
    };
    const array before_end = positions(keys) < bound(0);
    return mask.shape(0) == 2 * batch ? before_end && positions(keys) >= bound(batch) : before_end;
  }

  Attending attend(const Arrays& qkv, const Value& mask, const Value& bias, int past) const {
    Attending attending(qkv[0], qkv[1], qkv[2], scale);
    if (bias) attending.add_bias(*bias);
    if (mask) {
      // A filter value beyond half precision would become infinite.
      const double value = std::max<double>(masked, mx::finfo(qkv[0].dtype()).min);
      attending.add_bias(mx::where(kept_keys(*mask, qkv[0].shape(0), qkv[1].shape(2)), scalar_like(0, qkv[0]),
                                   scalar_like(value, qkv[0])));
    }
    if (is_causal && qkv[0].shape(2) > 1)
      attending.allow(attending.distances(scalar(past, mx::int64)) >= scalar(0, mx::int64));
    return attending;
  }

  int heads;
  double scale, masked;
  bool is_causal;
};

Lowering attention(const Node& node) {
  if (node.flag("do_rotary") || node.flag("past_present_share_buffer"))
    reject("rotation and a shared cache are not implemented");
  return [settings = Settings(node), listed = to_shape(node.integers("qkv_hidden_sizes")),
          wants_present = node.has_output(1)](const Inputs& in) {
    const int width = with_rank(in[1], 2, "the weights").shape(1);
    const Shape sizes = listed.empty() ? Shape(3, width / 3) : listed;
    if (sizes.size() != 3 || int64_t{sizes[0]} + sizes[1] + sizes[2] != width)
      reject("the weights are not those of Q, K and V");
    array projected = fused::product(with_rank(in[0], 3, "the input"), in[1]);
    if (in.has(2)) projected = projected + with_shape(in[2], {width}, "the bias");
    Arrays qkv;
    for (int i = 0, start = 0; i < 3; start += sizes[i++]) {
      const Value past = i > 0 && in.has(4) ? Value(pick(with_rank(in[4], 5, "the past"), 0, i - 1)) : std::nullopt;
      qkv.push_back(after_past(past, split_heads(slice_axis(projected, 2, start, start + sizes[i]), settings.heads)));
    }
    Arrays outputs{
        merge_heads(settings.attend(qkv, in.optional(3), in.optional(5), qkv[1].shape(2) - qkv[0].shape(2)).result())};
    if (wants_present) outputs.push_back(mx::stack({qkv[1], qkv[2]}, 0));
    return outputs;
  };
}

// The biases of the queries, keys and values lie end to end.
void add_biases(std::span<array> heads, const array& biases) {
  int start = 0;
  for (array& x : heads) {
    const Shape shape{x.shape(1), 1, x.shape(3)};
    x = x + mx::reshape(slice_axis(with_rank(biases, 1, "the bias"), 0, start, start + shape[0] * shape[2]), shape);
    start += shape[0] * shape[2];
  }
  if (biases.shape(0) < start || (heads.size() == 3 && biases.shape(0) > start))
    reject("the bias must have ", start, " entries");
}

Lowering multi_head_attention(const Node& node) {
  if (node.has_input(8) || node.has_input(9)) reject("a shared cache is not implemented");
  return [settings = Settings(node), wants_scores = node.has_output(3)](const Inputs& in) {
    Arrays qkv;
    for (size_t i = 0; qkv.size() < 3; ++i) {
      const array& x = in[i];
      // Rank 5 packs several of Q, K and V as [batch, positions, heads, which, size].
      for (int which = 0; x.ndim() == 5 && which < x.shape(3); ++which)
        qkv.push_back(mx::swapaxes(pick(x, 3, which), 1, 2));
      if (x.ndim() != 5) qkv.push_back(x.ndim() == 4 ? x : split_heads(x, settings.heads));
    }
    if (qkv.size() != 3) reject("the inputs do not hold Q, K and V");
    // Keys and values that come as heads are a finished cache, to which the bias has been added.
    if (in.has(3)) add_biases(std::span(qkv).first(in.has(1) && in[1].ndim() == 4 ? 1 : 3), in[3]);
    for (const int i : {1, 2}) qkv[i] = after_past(in.optional(5 + i), qkv[i]);
    const Attending attending = settings.attend(qkv, in.optional(4), in.optional(5), in.has(6) ? in[6].shape(2) : 0);
    Arrays outputs{merge_heads(attending.result()), qkv[1], qkv[2]};
    if (wants_scores) outputs.push_back(mx::astype(attending.scores(Attending::Stage::biased), qkv[0].dtype()));
    return outputs;
  };
}

Lowering packed_attention(const Node& node) {
  return [settings = Settings(node)](const Inputs& in) {
    Arrays qkv;
    for (int i = 0; i < 3; ++i) {
      qkv.push_back(in.has(1) ? split_heads(mx::expand_dims(in[i], 0), settings.heads)
                              : mx::expand_dims(mx::swapaxes(pick(with_rank(in[0], 4, "the query"), 2, i), 0, 1), 0));
    }
    if (in.has(3)) add_biases(qkv, in[3]);
    const std::vector<int> starts = sequence_starts(in, 5, qkv[0].shape(2));
    Arrays results;
    for (int sequence = 0; sequence + 1 < std::ssize(starts); ++sequence) {
      Arrays own;
      for (const array& x : qkv) own.push_back(slice_axis(x, 2, starts[sequence], starts[sequence + 1]));
      Value bias;
      if (in.has(6)) {
        const int row = with_rank(in[6], 4, "attention_bias").shape(0) == 1 ? 0 : sequence;
        bias = mx::slice(in[6], {row, 0, 0, 0}, {row + 1, in[6].shape(1), own[0].shape(2), own[0].shape(2)});
      }
      results.push_back(mx::squeeze(merge_heads(settings.attend(own, std::nullopt, bias, 0).result()), 0));
    }
    return mx::concatenate(results, 0);
  };
}

// Which of the three streams of positions each pair of elements follows.
std::vector<int64_t> streams_of_pairs(const Node& node) {
  const Shape sections = to_shape(node.integers("mrope_section"));
  if (sections.size() != 3 || std::ranges::max(sections) > 1 << 16) reject("mrope_section is ", bracketed(sections));
  std::vector<int64_t> streams;
  for (int stream = 0; stream < 3; ++stream) streams.insert(streams.end(), sections[stream], stream);
  for (int pair = 0; node.flag("mrope_layout") && pair < std::ssize(streams); ++pair) {
    streams[pair] = pair < 3 * sections[pair % 3] ? pair % 3 : 0;
  }
  return streams;
}

Lowering rotary_embedding(const Node& node) {
  if (node.flag("is_packed_batching")) reject("packed batches are not implemented");
  const bool is_multimodal = node.op == "MRotaryEmbedding";
  return [interleaved = node.flag("interleaved"), heads = node.integer("num_heads", 0),
          rotated = node.integer("rotary_embedding_dim", 0), gain = is_multimodal ? node.number("scale", 1) : 1,
          streams = is_multimodal ? streams_of_pairs(node) : std::vector<int64_t>()](const Inputs& in) {
    const int pairs = rotated == 0 ? with_rank(in[2], 2, "a cache").shape(1) : to_size(rotated) / 2;
    const array x = in[0].ndim() == 3 ? split_heads(in[0], heads > 0 ? heads : in[0].shape(2) / std::max(2 * pairs, 1))
                                      : with_rank(in[0], 4, "the input");
    // A single position is that of the first token.
    const array at = in[1].ndim() >= 2 ? in[1] : mx::reshape(in[1], {1, 1}) + positions(x.shape(2));
    const auto angles = [&](const array& cache) {
      const array rows = first_angles(rows_at(cache, at, in), pairs);
      if (streams.empty()) return with_rank(rows, 3, "the angles");
      if (rows.ndim() != 4 || rows.shape(0) != 3 || rows.shape(3) != std::ssize(streams))
        reject("the positions or the sections do not fit");
      return widened(mx::squeeze(mx::take_along_axis(rows, constant(streams, {1, 1, 1, rows.shape(3)}), 0), 0)) *
             scalar(gain, mx::float32);
    };
    const array y = rotate(x, angles(in[2]), angles(in[3]), interleaved);
    return in[0].ndim() == 3 ? merge_heads(y) : y;
  };
}

}  // namespace

void declare_microsoft_attention(Registry& op) {
  op("Attention", kMicrosoft).build(attention);
  op("MultiHeadAttention", kMicrosoft).extends({{6, 1}, {7, 2}}).build(multi_head_attention);
  op("RotaryEmbedding", kMicrosoft).build(rotary_embedding);
  op("MRotaryEmbedding", kMicrosoft).build(rotary_embedding);
  op("PackedMultiHeadAttention", kMicrosoft).host_inputs({5}).build(packed_attention);
}

}  // namespace ortmlx::ops
