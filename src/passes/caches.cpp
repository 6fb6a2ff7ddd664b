#include <bit>

#include "fused/attention.h"
#include "fused/cached_attention.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

// More are a prompt, whose length seldom comes back, and which the tiled kernels of plain attention serve better.
constexpr int kMostQueries = 7;
constexpr unsigned kShortestBias = 1024;

// The rows that `present` adds to `past`.
Match appended(const array& present, const array& past) {
  const bool appends = is(present, "Concatenate") && present.ndim() == 4 && present.inputs().size() == 2 &&
                       state_of<mx::Concatenate>(present) == 2 && same(operand(present, 0), past);
  return appends ? Match(operand(present, 1)) : std::nullopt;
}

// Whether `node` holds the matrices of `present` in their order, each the same number of times in a row.
bool repeats(const array& node, const array& present) {
  bool is_transposed = false;
  for (const array* to = &node; !same(*to, present); to = &operand(*to, 0)) {
    if (!is_view(*to) || operand(*to, 0).ndim() < 3 || to->ndim() < 3) return false;
    const array& from = operand(*to, 0);
    const int rank = rank_of(*to);
    if (is(*to, "Transpose")) {
      Axes swapped = axis_range(0, rank);
      std::swap(swapped[rank - 2], swapped[rank - 1]);
      if (state_of<mx::Transpose>(*to) != swapped) return false;
      is_transposed = !is_transposed;
    } else if (is(*to, "Broadcast")) {
      Shape single = to->shape();
      single[rank - 3] = 1;
      if (from.shape() != single) return false;
    } else if (!is_reshape(*to) || from.shape(-2) != to->shape(-2) || from.shape(-1) != to->shape(-1)) {
      return false;
    }
  }
  return !is_transposed;
}

// The mask of scores of this shape, with its rows padded to a length that lasts for many steps.
array padded(const array& mask, Shape scores) {
  const array distinct = unreshaped(mask).shape() == scores ? unbroadcast(unreshaped(mask)) : mx::reshape(mask, scores);
  const int keys = scores.back();
  scores.back() = to_size(std::max(std::bit_ceil<unsigned>(keys), kShortestBias));
  Shape rows = mx::broadcast_shapes(distinct.shape(), {keys});
  Shape margin = rows;
  margin.back() = scores.back() - keys;
  const array whole = mx::concatenate({mx::broadcast_to(distinct, rows), filled(margin, 0, mask.dtype())}, -1);
  return mx::broadcast_to(whole, scores);
}

}  // namespace

std::optional<Arrays> attend_by_reference(Tape& tape, const array& table, const array& last_rows) {
  const array keys = tape.outputs()[0];
  const array values = tape.outputs()[1];
  const Match new_keys = appended(keys, tape.inputs()[0]);
  const Match new_values = appended(values, tape.inputs()[1]);
  if (!new_keys || !new_values || keys.shape() != values.shape() || !is_single_or_half(type_of(keys)))
    return std::nullopt;
  const int added = new_keys->shape(2);
  if (added == 0 || added > kMostQueries || !fused::CachedAttention::takes_heads_of(keys.shape(3))) return std::nullopt;

  Arrays attended;
  tape.rewrite([&](const array& node) -> Match {
    const auto* attention = fused::as<fused::Attention>(node);
    if (attention == nullptr || !attended.empty() || node.size() == 0 || node.shape(-2) != added ||
        !repeats(operand(node, 1), keys) || !repeats(operand(node, 2), values)) {
      return std::nullopt;
    }
    const array queries = mx::reshape(operand(node, 0), {keys.shape(0), -1, added, keys.shape(3)});
    Arrays inputs{queries, *new_keys, *new_values, table, last_rows};
    const bool has_bias = node.inputs().size() > 3;
    if (has_bias) inputs.push_back(padded(operand(node, 3), {keys.shape(0), queries.shape(1), added, keys.shape(2)}));
    attended = fused::CachedAttention::apply(
        {.scale = attention->scale, .has_bias = has_bias, .zero_undefined_rows = attention->zero_undefined_rows},
        inputs);
    return mx::reshape(mx::swapaxes(attended[0], 1, 2), node.shape());
  });
  if (attended.empty()) return std::nullopt;
  Arrays outputs = tape.outputs();
  std::copy_n(attended.begin() + 1, 2, outputs.begin());
  return outputs;
}

}  // namespace ortmlx::passes
