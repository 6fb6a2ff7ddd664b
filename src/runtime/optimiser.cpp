#include "runtime/optimiser.h"

#include "fused/cached_attention.h"
#include "fused/repeat.h"
#include "passes/passes.h"

namespace ortmlx {

void for_each_tape(Tape& tape, const std::function<void(Tape&)>& visit) {
  visit(tape);
  for (const array& node : tape.nodes()) {
    if (fused::Repeat* loop = fused::Repeat::of(node)) for_each_tape(loop->body, visit);
  }
}

void optimise(Tape& tape, Folder& folder, const Options& options) {
  folder.fold(tape);
  passes::fuse_activations(tape);
  passes::fuse_norms(tape);
  passes::fuse_rotations(tape);
  passes::fuse_attention(tape);
  passes::fuse_epilogues(tape);
  if (options.half_precision && passes::halve_precision(tape)) folder.fold(tape);
  passes::merge_projections(tape);
  folder.fold(tape);
  passes::fuse_few_rows(tape);
}

std::vector<std::string> census(const Tape& tape) {
  std::map<std::string, int> counts;
  for (const array& node : tape.nodes()) {
    if (!node.inputs().empty() && !is_view(node)) ++counts[node.primitive().name()];
  }
  std::vector<std::string> entries;
  entries.reserve(counts.size());
  for (const auto& [name, count] : counts) entries.push_back(text(count, ' ', name));
  return entries;
}

bool is_light(const Tape& tape) {
  constexpr size_t kMostElements = size_t{1} << 16U;
  size_t elements = 0;
  for (const array& node : tape.nodes()) {
    if (fused::Repeat::of(node) != nullptr || is(node, fused::CachedAttention::kName)) return false;
    if (!is_view(node)) elements += node.size();
  }
  return elements <= kMostElements;
}

}  // namespace ortmlx
