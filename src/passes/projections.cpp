#include <map>

#include "fused/product.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

// A product with constant weights, a constant bias if any, and nothing else in its epilogue.
bool is_projection(const array& node) {
  const auto* product = fused::as<fused::Product>(node);
  if (product == nullptr || product->epilogue != fused::Epilogue{.has_bias = product->epilogue.has_bias}) return false;
  const Arrays& inputs = node.inputs();
  return inputs[1].ndim() == 2 && std::all_of(inputs.begin() + 1, inputs.end(), viewed_weight);
}

// Identifies the rows that a projection reads, however they were reshaped.
std::pair<uintptr_t, int> rows_of(const array& projection) {
  return {unreshaped(operand(projection, 0)).id(), operand(projection, 0).shape(-1)};
}

// Plans share merged weights only if all put them in the same order, whichever their tapes meet first.
size_t seniority(const array& projection) {
  static size_t count = 0;
  return *viewed_weight(operand(projection, 1))->form("seniority", [] { return std::make_shared<size_t>(count++); });
}

// One result for each member, all views of a single product of `rows`.
Arrays merge(const array& rows, const Arrays& members) {
  Arrays weights;
  Arrays biases;
  bool has_bias = false;
  for (const array& member : members) {
    const bool own_bias = member.inputs().size() > 2;
    has_bias |= own_bias;
    weights.push_back(operand(member, 1));
    biases.push_back(own_bias ? operand(member, 2) : filled({member.shape(-1)}, 0, member.dtype()));
  }
  Arrays inputs{rows, mx::concatenate(weights, 1)};
  if (has_bias) inputs.push_back(mx::concatenate(biases, 0));
  Shape stop = rows.shape();
  stop.back() = inputs[1].shape(1);
  const array merged = fused::make(fused::Product{{.has_bias = has_bias}}, stop, std::move(inputs));

  Arrays results;
  Shape start(stop.size(), 0);
  for (const array& member : members) {
    stop.back() = start.back() + member.shape(-1);
    results.push_back(mx::reshape(mx::slice(merged, start, stop), member.shape()));
    start.back() = stop.back();
  }
  return results;
}

}  // namespace

void merge_projections(Tape& tape) {
  std::map<std::pair<uintptr_t, int>, std::shared_ptr<Arrays>> groups;
  NodeMap<std::shared_ptr<Arrays>> group_of;
  for (const array& node : tape.nodes()) {
    if (!is_projection(node)) continue;
    auto& group = groups[rows_of(node)];
    if (!group) group = std::make_shared<Arrays>();
    group->insert(std::ranges::upper_bound(*group, seniority(node), {}, seniority), node);
    group_of.emplace(node.id(), group);
  }

  // A group is merged when its first member comes up, by which time that member's input is rewritten.
  NodeMap<array> results;
  tape.rewrite([&](const array& node) -> Match {
    const auto found = group_of.find(node.id());
    if (found == group_of.end() || found->second->size() < 2) return std::nullopt;
    const Arrays& members = *found->second;
    if (!results.contains(node.id())) {
      const Arrays merged = merge(operand(node, 0), members);
      for (size_t i = 0; i < members.size(); ++i) results.emplace(members[i].id(), merged[i]);
    }
    return results.at(node.id());
  });
}

}  // namespace ortmlx::passes
