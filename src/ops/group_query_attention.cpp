// GroupQueryAttention and PagedAttention: causal attention that also brings a cache up to date.
#include "fused/cached_attention.h"
#include "fused/statistics.h"
#include "ops/attention.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

struct Heads {
  array queries, keys, values;
};

// What the two operators share.
struct Settings {
  Settings(const Node& node, const char* causal_key)
      : heads(node.count("num_heads")),
        cache_heads(node.count("kv_num_heads")),
        window(static_cast<int>(std::clamp<int64_t>(node.integer("local_window_size", -1), 0, INT32_MAX))),
        scale(node.number("scale", 0)),
        softcap(node.number("softcap", 0)),
        query_epsilon(node.number("q_norm_epsilon", node.number("qk_norm_epsilon", 1e-6F))),
        key_epsilon(node.number("k_norm_epsilon", node.number("qk_norm_epsilon", 1e-6F))),
        causal(node.flag(causal_key, true)),
        rotates(node.flag("do_rotary")),
        interleaved(node.flag("rotary_interleaved")),
        smooth(node.integer("smooth_softmax", 0) == 1) {
    if (heads % cache_heads != 0) reject(cache_heads, " heads of keys do not divide ", heads, " heads of queries");
    if (node.has_input(3) && node.input_types[3] != node.input_types[0]) reject("a quantised cache is not implemented");
  }

  // From Q, K and V, which may be packed into the first. `norms` is the first of the inputs with their weights.
  Heads split(const Arrays& qkv, const Inputs& in, size_t norms) const {
    const bool is_packed = qkv.size() == 1;
    const array first = split_heads(qkv[0], is_packed ? heads + 2 * int64_t{cache_heads} : heads);
    const auto cached = [&](int i) {
      const int start = heads + (i - 1) * cache_heads;
      return is_packed ? slice_axis(first, 1, start, start + cache_heads) : split_heads(qkv.at(i), cache_heads);
    };
    Heads result{slice_axis(first, 1, 0, heads), cached(1), cached(2)};
    const Shape shape{first.shape(0), cache_heads, result.keys.shape(2) == 0 ? 0 : first.shape(2), first.shape(3)};
    with_shape(result.keys, shape, "the keys, as heads,");
    with_shape(result.values, shape, "the values, as heads,");
    if (in.has(norms)) {
      result.queries = fused::norm(result.queries, 3, in[norms], std::nullopt, query_epsilon, /*centered=*/false);
      result.keys = fused::norm(result.keys, 3, in[norms + 1], std::nullopt, key_epsilon, /*centered=*/false);
    }
    return result;
  }

  // `at` is [batch, positions].
  void rotate_at(Heads& qkv, const array& at, const Inputs& in, size_t cosines) const {
    const auto angles = [&](size_t index) { return rows_at(in[index], at, in); };
    for (array* x : {&qkv.queries, &qkv.keys}) {
      if (x->shape(2) > 0) *x = rotate(*x, angles(cosines), angles(cosines + 1), interleaved);
    }
  }

  Value sinks(const Inputs& in) const {
    constexpr size_t kSinks = 11;
    if (in.has(kSinks)) return with_shape(in[kSinks], {heads}, "head_sink");
    return smooth ? Value(filled({heads}, 0, in[0].dtype())) : std::nullopt;
  }

  // `totals` counts the keys of each sequence, the new ones included, as [batch, 1, 1, 1].
  array attend(const Heads& qkv, const array& totals, const Value& bias, const Value& sink) const {
    const int queries = qkv.queries.shape(2);
    const int keys = qkv.keys.shape(2);
    const array own = mx::maximum(totals - integer(queries), integer(0)) + positions(queries, 1);
    const array last = causal ? mx::minimum(own + integer(1), totals) : totals;
    array seen = positions(keys) < last;
    if (window > 0) seen = seen && positions(keys) >= last - integer(window);
    array terms = mx::where(seen, bias.value_or(scalar_like(0, qkv.queries)), lowest(qkv.queries.dtype()));

    // A sink is one more key, whose value is zero.
    const auto extended = [&](const array& x) { return sink ? pad_axis(x, 2, 0, 1, scalar_like(0, x)) : x; };
    if (sink) {
      const auto spread = [&](const array& x, int width) {
        return mx::broadcast_to(x, {qkv.queries.shape(0), heads, queries, width});
      };
      terms = mx::concatenate({spread(terms, keys), spread(mx::expand_dims(*sink, {1, 2}), 1)}, 3);
    }
    Attending attending(qkv.queries, extended(qkv.keys), extended(qkv.values), scale, softcap);
    attending.add_bias(terms);
    return merge_heads(attending.result());
  }

  int heads, cache_heads, window;
  double scale, softcap, query_epsilon, key_epsilon;
  bool causal, rotates, interleaved, smooth;
};

enum GroupInput : uint8_t {
  kPastKeys = 3,
  kPastValues,
  kLastRows,
  kTotal,
  kCosines,
  kSines,
  kPositions,
  kBias,
  kNorms = 14,
  kQueryLengths = 16
};

array last_rows(const Inputs& in) { return mx::reshape(in[kLastRows], {in[0].shape(0)}); }

Heads new_heads(const Settings& settings, const Inputs& in) {
  Heads qkv = settings.split(in.has(1) ? Arrays{in[0], in[1], in[2]} : Arrays{in[0]}, in, kNorms);
  if (qkv.queries.shape(2) == 0 || qkv.queries.shape(3) == 0) reject("the query is empty");
  for (const size_t index : {kPastKeys, kPastValues}) {
    if (!in.has(index)) continue;
    Shape shape = qkv.keys.shape();
    shape[2] = with_rank(in[kPastKeys], 4, "the past").shape(2);
    with_shape(in[index], shape, "the past");
  }
  if (settings.rotates && in.has(kPositions)) {
    // A first prompt counts on from its first position.
    const int queries = qkv.queries.shape(2);
    const array counted = slice_axis(mx::flatten(in[kPositions]), 0, 0, 1) + positions(queries);
    const array is_first = mx::reshape(in[kTotal], {}) == scalar_like(queries, in[kTotal]);
    const array given = in[kPositions].size() == 1 ? counted : mx::where(is_first, counted, in[kPositions]);
    settings.rotate_at(qkv, mx::broadcast_to(given, {qkv.queries.shape(0), queries}), in, kCosines);
  }
  return qkv;
}

Lowering group_query_attention(const Node& node) {
  if (node.flag("sliding_window_cache") || node.has_input(kQueryLengths) || node.has_output(3)) {
    reject("sliding_window_cache, query_seqlens and output_qk are not implemented");
  }
  if (!node.has_input(kLastRows) || !node.has_input(kTotal)) reject("the lengths are missing");
  return [settings = Settings(node, "causal")](const Inputs& in) {
    Heads qkv = new_heads(settings, in);
    const int queries = qkv.queries.shape(2);
    const int added = qkv.keys.shape(2);
    const int total = to_size(in.integer(kTotal));
    const int room = in.has(kPastKeys) ? in[kPastKeys].shape(2) : 0;
    if (total < queries) reject("the total length is ", total, ", but ", queries, " tokens are new");
    const array given = mx::expand_dims(mx::astype(last_rows(in), mx::int64), {1, 2, 3}) + integer(1);
    const int64_t most = std::min<int64_t>(total, int64_t{room} + added);
    const array fits = mx::astype(given >= integer(1) && given <= integer(most), mx::int64);
    const array totals =
        given * fused::checked_nonzero(fits, text(in.node(), ": a sequence does not have 1 to ", most, " tokens"));
    if (settings.rotates && !in.has(kPositions)) {
      const array before = mx::maximum(mx::reshape(totals, {given.shape(0), 1}) - integer(queries), integer(0));
      settings.rotate_at(qkv, before + positions(queries), in, kCosines);
    }

    const int capacity = std::max(total, room);
    const array offsets = positions(capacity, 1) - mx::maximum(totals - integer(added), integer(0));
    const auto present = [&](const array& rows, size_t past) {
      const array zero = scalar_like(0, rows);
      const array kept =
          in.has(past) ? mx::where(offsets < integer(0), pad_axis(in[past], 2, 0, capacity - room, zero), zero) : zero;
      if (added == 0) return mx::broadcast_to(kept, {rows.shape(0), rows.shape(1), capacity, rows.shape(3)});
      const array placed = mx::take_along_axis(rows, mx::clip(offsets, integer(0), integer(added - 1)), 2);
      return mx::where(offsets >= integer(0) && offsets < integer(added), placed, kept);
    };
    const array keys = present(qkv.keys, kPastKeys);
    const array values = present(qkv.values, kPastValues);
    const Heads all{qkv.queries, slice_axis(keys, 2, 0, total), slice_axis(values, 2, 0, total)};
    return Arrays{settings.attend(all, totals, in.optional(kBias), settings.sinks(in)), keys, values};
  };
}

Lowering with_caches_by_reference(const Node& node) {
  if (node.has_input(kBias)) return nullptr;
  return [settings = Settings(node, "causal")](const Inputs& in) {
    const auto [queries, keys, values] = new_heads(settings, in);
    const int size = queries.shape(3);
    if (!fused::CachedAttention::takes_heads_of(size)) {
      reject("the size of a head must be a multiple of 8 up to ", fused::CachedAttention::kWidestHead);
    }
    Arrays inputs{queries, keys, values, in.caches(), last_rows(in)};
    const bool rotates = settings.rotates && !in.has(kPositions);
    if (rotates) {
      if (with_rank(in[kCosines], 2, "cos_cache").shape(1) > size / 2 || in[kCosines].size() == 0)
        reject("the angles do not fit the heads");
      inputs.insert(inputs.end(), {in[kCosines], with_shape(in[kSines], in[kCosines].shape(), "sin_cache")});
    }
    const Value sinks = settings.sinks(in);
    if (sinks) inputs.push_back(*sinks);
    Arrays outputs = fused::CachedAttention::apply(
        {.scale = settings.scale == 0 ? 1 / std::sqrt(size) : settings.scale,
         .softcap = settings.softcap,
         .window = settings.window,
         .causal = settings.causal,
         .rotates = rotates,
         .interleaved = settings.interleaved,
         .has_sinks = sinks.has_value(),
         .positions = {fused::Check::Kind::index, rotates ? in[kCosines].shape(0) : 0, in.node()}},
        inputs);
    outputs[0] = mx::flatten(outputs[0], 2);
    return outputs;
  };
}

// Each sequence attends over all the pages of its row of the table, of which its length masks the rest.
Lowering paged_attention(const Node& node) {
  enum Input : uint8_t {
    kKeyCache = 3,
    kValueCache,
    kStarts,
    kPastLengths,
    kPages,
    kPagedCosines,
    kSlots = 10,
    kPagedNorms = 12
  };
  node.choice("kv_cache_layout", {"SEPARATE"});
  if (node.integer("rotary_offset", 0) != 0) reject("rotary_offset is not implemented");
  if (!node.has_output(1) || !node.has_output(2)) reject("inputs are never written, so the caches must be outputs too");
  return [settings = Settings(node, "is_causal")](const Inputs& in) {
    const std::vector<int> starts = sequence_starts(in, kStarts, with_rank(in[0], 2, "the query").shape(0));
    const int batch = static_cast<int>(starts.size()) - 1;
    Arrays packed;
    for (size_t i = 0; i < (in.has(1) ? 3 : 1); ++i) packed.push_back(mx::expand_dims(in[i], 0));
    Heads qkv = settings.split(packed, in, kPagedNorms);
    const Shape shape = with_rank(in[kKeyCache], 4, "key_cache").shape();
    for (const size_t index : {kKeyCache, kValueCache})
      with_shape(in[index], {shape[0], shape[1], settings.cache_heads, qkv.keys.shape(3)}, "a cache");

    std::vector<int64_t> owners;
    std::vector<int64_t> ranks;
    for (int sequence = 0; sequence < batch; ++sequence) {
      owners.resize(starts[sequence + 1], sequence);
      for (int rank = 0; ranks.size() < owners.size(); ++rank) ranks.push_back(rank);
    }
    const array pasts = mx::astype(with_shape(in[kPastLengths], {batch}, "past_seqlens"), mx::int64);
    const array at = mx::take(pasts, constant(owners)) + constant(ranks);
    if (settings.rotates) settings.rotate_at(qkv, mx::expand_dims(at, 0), in, kPagedCosines);

    // A negative page or slot leads to one more row, which is then dropped.
    const array pages = mx::astype(
        with_shape(in[kPages], {batch, with_rank(in[kPages], 2, "block_table").shape(1)}, "block_table"), mx::int64);
    const int rows = to_size(int64_t{shape[0]} * shape[1]);
    const auto valid = [&](const array& slot) {
      return mx::where(slot < integer(0), integer(rows),
                       fused::checked_indices(mx::maximum(slot, integer(0)), rows, in.node()));
    };
    const array slots = valid(mx::flatten(mx::expand_dims(pages, 2) * integer(shape[1]) + positions(shape[1]), 1));
    const array written = in.has(kSlots)
                              ? valid(mx::astype(with_shape(in[kSlots], at.shape(), "slot_mapping"), mx::int64))
                              : mx::take(mx::flatten(slots), constant(owners) * integer(slots.shape(1)) +
                                                                 fused::checked_indices(at, slots.shape(1), in.node()));
    const auto updated = [&](size_t index, const array& heads) {
      const array cache = pad_axis(mx::flatten(in[index], 0, 1), 0, 0, 1, scalar_like(0, heads));
      return mx::scatter(cache, written, mx::expand_dims(mx::swapaxes(mx::squeeze(heads, 0), 0, 1), 1), 0);
    };
    const array keys = updated(kKeyCache, qkv.keys);
    const array values = updated(kValueCache, qkv.values);

    Arrays results;
    for (int sequence = 0; sequence < batch; ++sequence) {
      const array own = pick(slots, 0, sequence);
      const array total = pick(pasts, 0, sequence) + integer(starts[sequence + 1] - starts[sequence]);
      const array is_mapped = own < integer(rows) && positions(own.shape(0)) < total;
      const auto gathered = [&](const array& cache) {
        const array x = mx::expand_dims(mx::swapaxes(mx::take(cache, own, 0), 0, 1), 0);
        return mx::where(mx::expand_dims(is_mapped, 1), x, scalar_like(0, x));
      };
      const Heads all{slice_axis(qkv.queries, 2, starts[sequence], starts[sequence + 1]), gathered(keys),
                      gathered(values)};
      const array bias = mx::where(is_mapped, scalar_like(0, keys), lowest(keys.dtype()));
      results.push_back(
          mx::squeeze(settings.attend(all, mx::reshape(total, {1, 1, 1, 1}), bias, settings.sinks(in)), 0));
    }
    const auto stored = [&](const array& cache) { return mx::reshape(slice_axis(cache, 0, 0, rows), shape); };
    return Arrays{mx::concatenate(results, 0), stored(keys), stored(values)};
  };
}

}  // namespace

void declare_group_query_attention(Registry& op) {
  op("GroupQueryAttention", kMicrosoft)
      .host_inputs({kTotal})
      .caches({{kPastKeys, kPastValues}, {1, 2}, kLastRows, kTotal, with_caches_by_reference})
      .build(group_query_attention);
  op("PagedAttention", kMicrosoft).host_inputs({5}).build(paged_attention);
}

}  // namespace ortmlx::ops
