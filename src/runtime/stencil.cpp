#include "runtime/stencil.h"

#include "core/mlx_thread.h"
#include "passes/match.h"
#include "runtime/folder.h"

namespace ortmlx {

Arrays Stencil::applied(const Arrays& arguments) const {
  NodeMap<array> copies;
  for (const auto& [formal, argument] : std::views::zip(formals, arguments)) {
    if (is(formal, "Constant")) Folder().fold(argument);
    if (formal.shape() != argument.shape() || formal.dtype() != argument.dtype() ||
        (is(formal, "Constant") && !formal.primitive().is_equivalent(argument.primitive()))) {
      reject("an argument does not fit the stencil");
    }
    copies.emplace(formal.id(), argument);
  }
  const auto copied = [&](const Arrays& originals) {
    return Arrays(std::from_range,
                  originals | std::views::transform([&](const array& x) { return copies.at(x.id()); }));
  };
  const Tape tape({}, results);
  for (const array& node : tape.nodes()) {
    if (copies.contains(node.id())) continue;
    const Arrays made = reapply(node, copied(node.inputs()), node.primitive().stream());
    for (const auto& [output, copy] : std::views::zip(node.outputs(), made)) copies.emplace(output.id(), copy);
  }
  return copied(results);
}

Arrays Stencil::cut_out_terms(std::span<const array> barred) {
  const Tape tape({}, results);
  NodeSet inside;
  for (const array& formal : formals) inside.insert(formal.id());
  const auto is_inside = [&](const array& node) { return inside.contains(node.id()); };
  Arrays terms;
  NodeMap<array> stand_ins;
  const auto cut = [&](Arrays& operands) {
    for (array& operand : operands) {
      if (is_inside(operand) || viewed_weight(operand)) continue;
      const array term = passes::unbroadcast(operand);
      const auto [entry, is_new] = stand_ins.try_emplace(term.id(), placeholder(term.shape(), type_of(term)));
      if (is_new) {
        terms.push_back(term);
        formals.push_back(entry->second);
      }
      operand = mx::broadcast_to(entry->second, operand.shape());
    }
  };
  for (const array& node : tape.nodes()) {
    if (std::ranges::contains(barred, node.id(), &array::id)) reject("a stencil depends on what it may not");
    if (std::ranges::none_of(node.inputs(), is_inside)) continue;
    for (array output : node.outputs()) {
      inside.insert(output.id());
      cut(output.inputs());
    }
  }
  cut(results);
  return terms;
}

}  // namespace ortmlx
