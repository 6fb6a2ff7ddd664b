#include "fused/fused.h"

namespace ortmlx::fused {

void expand(Tape& tape, const std::function<bool(const array&)>& keep) {
  const auto rule = [&](const array& node) -> std::optional<array> {
    const auto* operation = dynamic_cast<const Operation*>(&node.primitive());
    if (operation == nullptr || keep(node)) return std::nullopt;
    return operation->define(node.inputs());
  };
  // A definition may use other fused operations.
  while (tape.rewrite(rule)) {
  }
}

}  // namespace ortmlx::fused
