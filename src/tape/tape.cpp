#include "tape/tape.h"

#include "tape/leaves.h"
#include "tape/origins.h"

namespace ortmlx {

Tape::Tape(Arrays inputs, Arrays outputs, Origins* origins)
    : inputs_(std::move(inputs)), outputs_(std::move(outputs)), origins_(origins) {
  sort();
}

int Tape::uses(const array& node) const {
  const auto found = uses_.find(node.id());
  return found == uses_.end() ? 1 : found->second;
}

void Tape::sort() {
  struct Visit {
    const array* node;
    size_t next_input;
  };
  // An explicit stack, since a graph can be deeper than a thread's.
  std::vector<Visit> stack;
  Arrays sorted;
  sorted.reserve(nodes_.size());
  uses_.clear();

  const auto use = [&](const array& node) {
    const auto [entry, is_new] = uses_.try_emplace(node.id(), 0);
    ++entry->second;
    if (!is_new) return;
    for (const array& sibling : node.siblings()) uses_.try_emplace(sibling.id(), 0);
    if (!node.has_primitive()) {  // A literal that an MLX operation made for itself.
      replace_with_constant(node, std::make_shared<Weight>(type_of(node), node.shape(), node.data<void>()));
    }
    stack.push_back({&node, 0});
  };
  for (const array& output : outputs_) {
    use(output);
    while (!stack.empty()) {
      Visit& visit = stack.back();
      if (visit.next_input < visit.node->inputs().size()) {
        use(visit.node->inputs()[visit.next_input++]);
      } else {
        sorted.push_back(*visit.node);
        stack.pop_back();
      }
    }
  }
  nodes_ = std::move(sorted);
}

bool Tape::rewrite(const Rule& rule) {
  NodeMap<array> replacements;
  const auto redirect = [&](Arrays& operands) {
    if (replacements.empty()) return;
    for (array& operand : operands) {
      if (const auto found = replacements.find(operand.id()); found != replacements.end()) operand = found->second;
    }
  };
  const auto offer = [&](const array& node) {
    if (auto replacement = rule(node)) {
      if (origins_ != nullptr) origins_->inherit(*replacement, node);
      const int count = uses(node);
      uses_[replacement->id()] += count;
      replacements.emplace(node.id(), std::move(*replacement));
    }
  };
  for (array& node : nodes_) {
    redirect(node.inputs());
    for (array& sibling : node.siblings()) redirect(sibling.inputs());
    offer(node);
    for (const array& sibling : node.siblings()) offer(sibling);
  }
  if (replacements.empty()) return false;
  redirect(outputs_);
  sort();
  return true;
}

}  // namespace ortmlx
