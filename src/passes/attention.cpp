#include "fused/attention.h"

#include <cmath>

#include "fused/cached_attention.h"
#include "fused/product.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

bool is_bare_product(const array& node) {
  const auto* product = fused::as<fused::Product>(node);
  return product != nullptr && product->epilogue == fused::Epilogue{};
}

// Exporters widen half precision around the softmax, which the fused operation does anyway.
array without_casts(const Tape& tape, array node) {
  while (is_private(tape, node, "AsType") && is_single_or_half(type_of(operand(node, 0)))) {
    node = array(operand(node, 0));
  }
  return node;
}

// Moves constant factors from `node` into `scale`.
array without_scales(const Tape& tape, array node, double& scale) {
  if (is_private(tape, node, "Broadcast")) {
    const array source = without_scales(tape, operand(node, 0), scale);
    return same(source, operand(node, 0)) ? node : mx::broadcast_to(source, node.shape());
  }
  while (const auto scaled = tape.uses(node) == 1 ? as_scaled(node) : std::nullopt) {
    scale *= scaled->factor;
    node = scaled->value;
  }
  return node;
}

// A product drops the batch axes of a right factor that is one matrix for all heads. This puts them back.
array right_factor(const Tape& tape, const array& product) {
  const array& factor = operand(product, 1);
  if (factor.ndim() != 2 || !is_private(tape, factor, "Reshape")) return factor;
  const array& source = operand(factor, 0);
  if (source.ndim() != product.ndim() || source.shape(-2) != factor.shape(0) || source.shape(-1) != factor.shape(1)) {
    return factor;
  }
  Shape shape = product.shape();
  shape[rank_of(product) - 2] = factor.shape(0);
  return mx::broadcast_to(source, shape);
}

// The weights, given where(isnan(weights), 0, weights).
Match nan_guarded(const Tape& tape, const array& node) {
  if (!is_private(tape, node, "Select") || scalar_value(operand(node, 1)) != 0.0) return std::nullopt;
  const array& test = operand(node, 0);
  const array& weights = operand(node, 2);
  const bool guards = is_private(tape, test, "NotEqual") && same(operand(test, 0), weights) &&
                      same(operand(test, 1), weights) && tape.uses(weights) == 3;
  return guards ? Match(weights) : std::nullopt;
}

bool is_all_zero(const array& node) {
  const WeightPtr weight = viewed_weight(node);
  if (!weight) return false;
  const Bytes bytes = weight->bytes();
  return std::all_of(bytes.get(), bytes.get() + weight->size(), [](std::byte b) { return b == std::byte{0}; });
}

struct Scores {
  array queries, transposed_keys;
  double scale;
  Arrays masks;
};

// Reads scale * Q K' plus masks, in any order.
std::optional<Scores> match_scores(const Tape& tape, const array& root, int masks_allowed) {
  double scale = 1;
  const array node = without_scales(tape, without_casts(tape, root), scale);
  if (tape.uses(node) != 1) return std::nullopt;
  if (is_bare_product(node)) {
    const array queries = without_scales(tape, operand(node, 0), scale);
    const array keys = without_scales(tape, right_factor(tape, node), scale);
    return Scores{queries, keys, scale, {}};
  }
  if (scale != 1 || masks_allowed == 0) return std::nullopt;
  for (const int side : {0, 1}) {
    auto scores = is(node, "Add") ? match_scores(tape, operand(node, side), masks_allowed - 1) : std::nullopt;
    if (!scores) continue;
    if (!is_all_zero(operand(node, 1 - side))) scores->masks.push_back(operand(node, 1 - side));
    return scores;
  }
  return std::nullopt;
}

Match match_attention(const Tape& tape, const array& node) {
  if (!is_bare_product(node) || !is_single_or_half(type_of(node))) return std::nullopt;
  array weights = without_casts(tape, operand(node, 0));
  const Match guarded = nan_guarded(tape, weights);
  if (!guarded && tape.uses(weights) != 1) return std::nullopt;
  if (guarded) weights = *guarded;
  if (!is(weights, "Softmax")) return std::nullopt;

  const auto scores = match_scores(tape, operand(weights, 0), /*masks_allowed=*/2);
  const array values = right_factor(tape, node);
  if (!scores || scores->queries.dtype() != node.dtype() || values.ndim() != node.ndim() ||
      scores->transposed_keys.ndim() != node.ndim() || !std::isnormal(static_cast<float>(scores->scale))) {
    return std::nullopt;
  }
  Arrays inputs{scores->queries, mx::swapaxes(scores->transposed_keys, -1, -2), values};
  if (!scores->masks.empty()) {
    const Arrays& masks = scores->masks;
    const array mask = masks.size() == 1 ? masks[0] : unbroadcast(masks[0]) + unbroadcast(masks[1]);
    if (mask.dtype() != node.dtype()) return std::nullopt;
    inputs.push_back(mx::broadcast_to(mask, weights.shape()));
  }
  return fused::make(fused::Attention{scores->scale, guarded.has_value()}, node.shape(), std::move(inputs));
}

// The outputs of attention over caches, with the scale of its queries taken in. Empty if they have none.
Arrays with_scale(const Tape& tape, const array& node) {
  auto settings = static_cast<const fused::CachedAttention&>(node.primitive()).settings;
  Arrays inputs = node.inputs();
  inputs[0] = without_scales(tape, inputs[0], settings.scale);
  if (same(inputs[0], operand(node, 0)) || !std::isnormal(static_cast<float>(settings.scale))) return {};
  return fused::CachedAttention::apply(settings, inputs);
}

}  // namespace

void fuse_attention(Tape& tape) {
  NodeMap<Arrays> rescaled;
  tape.rewrite([&](const array& node) -> Match {
    if (!is(node, fused::CachedAttention::kName)) return match_attention(tape, node);
    const Arrays& outputs = rescaled.try_emplace(node.outputs()[0].id(), with_scale(tape, node)).first->second;
    return outputs.empty() ? std::nullopt : Match(outputs[node.sibling_position()]);
  });
}

}  // namespace ortmlx::passes
