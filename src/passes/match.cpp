#include "passes/match.h"

#include <cmath>

namespace ortmlx::passes {

const array& unbroadcast(const array& node) {
  const array* source = &node;
  while (is(*source, "Broadcast")) source = &operand(*source, 0);
  return *source;
}

const array& unreshaped(const array& node) {
  const array* source = &node;
  while (is_reshape(*source)) source = &operand(*source, 0);
  return *source;
}

const array& before_reshapes(const Tape& tape, const array& node) {
  const array* source = &node;
  while (is_reshape(*source) && tape.uses(*source) == 1) source = &operand(*source, 0);
  return *source;
}

bool is_about(const array& node, double value) {
  const auto held = scalar_value(node);
  return held && is_float(type_of(node)) && held == scalar_value(scalar_like(value, node));
}

Match with_constant(const array& node, std::string_view primitive, double value) {
  return other_operand(node, primitive, [&](const array& side) { return is_about(side, value); });
}

std::optional<Scaled> as_scaled(const array& node) {
  const bool divides = is(node, "Divide");
  if (!(divides || is(node, "Multiply")) || !is_float(type_of(node))) return std::nullopt;
  for (int side = 1; side >= (divides ? 1 : 0); --side) {
    const auto value = scalar_value(operand(node, side));
    if (value && std::isnormal(static_cast<float>(*value))) {
      return Scaled{operand(node, 1 - side), divides ? 1 / *value : *value};
    }
  }
  return std::nullopt;
}

Match as_vector_along(const array& term, int axis) {
  const array& source = unbroadcast(term);
  const int length = term.shape(axis);
  const int own_axis = axis - (rank_of(term) - rank_of(source));
  if (source.size() == 1) return mx::broadcast_to(mx::reshape(source, {1}), {length});
  if (own_axis < 0 || source.shape(own_axis) != length || source.size() != static_cast<size_t>(length)) {
    return std::nullopt;
  }
  return mx::reshape(source, {length});
}

}  // namespace ortmlx::passes
