// Small tests on nodes, from which the passes build their patterns.
#pragma once

#include "tape/leaves.h"
#include "tape/tape.h"

namespace ortmlx::passes {

using Match = std::optional<array>;

inline bool same(const array& a, const array& b) { return a.id() == b.id(); }
inline const array& operand(const array& node, int index) { return node.inputs()[index]; }

// True if `node` is the named primitive and nothing but its one reader needs it.
inline bool is_private(const Tape& tape, const array& node, std::string_view primitive) {
  return is(node, primitive) && tape.uses(node) == 1;
}

// What `node` was before any broadcasts.
const array& unbroadcast(const array& node);

// What `node` was before any reshapes, or before those that nothing else reads.
const array& unreshaped(const array& node);
const array& before_reshapes(const Tape& tape, const array& node);

// True if `node` repeats `value`, rounded to the node's type.
bool is_about(const array& node, double value);

// The other operand of a commutative `primitive` with one operand that satisfies `test`.
template <class Test>
Match other_operand(const array& node, std::string_view primitive, Test test) {
  if (!is(node, primitive)) return std::nullopt;
  if (test(operand(node, 1))) return operand(node, 0);
  if (test(operand(node, 0))) return operand(node, 1);
  return std::nullopt;
}

// The other operand of a commutative `primitive` applied to the constant `value`.
Match with_constant(const array& node, std::string_view primitive, double value);

struct Scaled {
  array value;
  double factor;
};

// Reads a multiplication or division of floats by a finite, non-zero constant.
std::optional<Scaled> as_scaled(const array& node);

// `term` as a vector, if it is broadcast along every axis but `axis`.
Match as_vector_along(const array& term, int axis);

}  // namespace ortmlx::passes
