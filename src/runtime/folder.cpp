#include "runtime/folder.h"

#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "fused/quantized.h"
#include "tape/leaves.h"

namespace ortmlx {
namespace {

// Smaller results are quicker to compute again than to look up.
constexpr size_t kSmallestShared = 1024;

// Lets the parts of a concatenation go, since each can be cut from the whole again.
void release_parts(const array& joined, const WeightPtr& whole) {
  const int axis = state_of<mx::Concatenate>(joined);
  const int64_t rows = element_count({joined.shape().begin(), joined.shape().begin() + axis});
  size_t offset = 0;
  for (const array& part : joined.inputs()) {
    const size_t width = part.nbytes() / rows;
    if (const WeightPtr weight = weight_of(part)) {
      weight->release([=](std::byte* restored) {
        const Bytes bytes = whole->bytes();
        for (int64_t row = 0; row < rows; ++row) {
          std::memcpy(restored + row * width, bytes.get() + row * (whole->size() / rows) + offset, width);
        }
      });
    }
    offset += width;
  }
}

// The part of a constant expression to evaluate: all of it but the views on top.
const array& without_views(const array& node) {
  const array* source = &node;
  while (is_view(*source)) {
    const array& input = source->inputs()[0];
    const bool may_copy = is(*source, "Reshape") || is(*source, "Flatten") || is(*source, "AsStrided");
    if (may_copy && is_view(input)) break;
    source = &input;
  }
  return *source;
}

}  // namespace

WeightPtr Folder::shared_result(const array& node) {
  Recipe recipe({node});
  const size_t hash = recipe.hash();
  const auto [first, last] = results_.equal_range(hash);
  for (auto entry = first; entry != last; ++entry) {
    WeightPtr weight = entry->second.weight.lock();
    if (weight && entry->second.recipe == recipe) return weight;
  }
  WeightPtr weight = cpu::evaluate(node);
  if (is(node, "Concatenate")) release_parts(node, weight);
  results_.emplace(hash, Result{std::move(recipe), weight});
  return weight;
}

void Folder::fold(const array& node) {
  if (is(node, "Constant")) return;
  // The outputs of one primitive become constants together, since none can stay a sibling of a constant.
  Arrays outputs = node.outputs();
  std::vector<WeightPtr> weights;
  for (const array& output : outputs) {
    if (output.size() == 0) weights.push_back(std::make_shared<Weight>(type_of(output), output.shape()));
    else weights.push_back(output.nbytes() < kSmallestShared ? cpu::evaluate(output) : shared_result(output));
  }
  outputs[0].detach();
  for (size_t i = 0; i < outputs.size(); ++i) replace_with_constant(outputs[i], std::move(weights[i]));
}

// A recipe holds its operands. Sweeps get rarer as results get more, or a full cache would slow down planning.
void Folder::forget_unused() {
  constexpr size_t kSweptPerFold = 64;
  if (folds_until_sweep_-- > 0) return;
  std::erase_if(results_, [](const auto& entry) { return entry.second.weight.expired(); });
  folds_until_sweep_ = results_.size() / kSweptPerFold;
}

void Folder::fold(Tape& tape) {
  forget_unused();
  NodeSet varying;
  varying.reserve(tape.nodes().size());
  Arrays frontier;
  const auto varies = [&](const array& node) { return varying.contains(node.id()); };
  const auto add_constants = [&](const Arrays& operands) {
    for (const array& operand : operands) {
      if (varies(operand)) continue;
      const array& root = operand.size() == 0 ? operand : without_views(operand);
      if (!is(root, "Constant")) frontier.push_back(root);
    }
  };
  for (const array& node : tape.nodes()) {
    // An empty result is known whatever it was computed from, so no kernel ever sees one.
    const bool is_known = node.size() == 0 && node.siblings().empty();
    const bool stays_compact = is(node, fused::Dequantize::kName) || is(node, fused::Unfolded::kName);
    if (!is(node, "Placeholder") && (is_known || (!stays_compact && std::ranges::none_of(node.inputs(), varies))))
      continue;
    for (const array& output : node.outputs()) varying.insert(output.id());
    add_constants(node.inputs());
  }
  add_constants(tape.outputs());
  for (const array& node : frontier) fold(node);
  if (!frontier.empty()) tape.sort();
}

}  // namespace ortmlx
