#include <cmath>
#include <numbers>

#include "fused/pointwise.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

// A tree of multiplications as a constant times the remaining factors, in any grouping.
struct Factors {
  double scale = 1;
  Arrays terms;

  Factors(const Tape& tape, const array& root) { collect(tape, root, 0); }

  bool scale_is(double value, const array& like) const {
    return std::abs(scale - value) <= 2 * mx::finfo(like.dtype()).eps * value;
  }
  bool is_power_of(const array& x, size_t exponent) const {
    return terms.size() == exponent && std::ranges::all_of(terms, [&](const array& t) { return same(t, x); });
  }

 private:
  void collect(const Tape& tape, const array& node, int depth) {
    constexpr int kDeepest = 4;
    const bool opens = depth == 0 || (depth < kDeepest && tape.uses(node) == 1);
    if (const auto scaled = opens ? as_scaled(node) : std::nullopt) {
      scale *= scaled->factor;
      collect(tape, scaled->value, depth + 1);
    } else if (opens && is(node, "Multiply")) {
      for (const array& side : node.inputs()) collect(tape, side, depth + 1);
    } else if (opens && is(node, "Power") && is_about(operand(node, 1), 3)) {
      terms.insert(terms.end(), 3, operand(node, 0));
    } else {
      terms.push_back(node);
    }
  }
};

// The argument of `function` in 1 + function(argument).
Match one_plus(const array& node, std::string_view function) {
  const Match call = with_constant(node, "Add", 1);
  return call && is(*call, function) ? Match(operand(*call, 0)) : std::nullopt;
}

bool is_erf_gate(const Tape& tape, const array& gate, const array& x) {
  const Match argument = one_plus(gate, "Erf");
  if (!argument) return false;
  const Factors factors(tape, *argument);
  return factors.is_power_of(x, 1) && factors.scale_is(1 / std::numbers::sqrt2, x);
}

bool is_tanh_gate(const Tape& tape, const array& gate, const array& x) {
  const Match argument = one_plus(gate, "Tanh");
  if (!argument) return false;
  const Factors outer(tape, *argument);
  if (outer.terms.size() != 1 || !outer.scale_is(std::sqrt(2 / std::numbers::pi), x)) return false;
  const Match cubic = other_operand(outer.terms[0], "Add", [&](const array& side) { return same(side, x); });
  if (!cubic) return false;
  const Factors inner(tape, *cubic);
  return inner.is_power_of(x, 3) && inner.scale_is(0.044715, x);
}

// The argument of min(max(argument, 0), top).
Match clipped(const array& node, double top) {
  const Match floored = with_constant(node, "Minimum", top);
  return floored ? with_constant(*floored, "Maximum", 0) : std::nullopt;
}

bool is_hard_gate(const array& gate, const array& x) {
  const Match shifted = clipped(gate, 1);
  const Match sloped = shifted ? with_constant(*shifted, "Add", 0.5) : std::nullopt;
  const Match argument = sloped ? with_constant(*sloped, "Multiply", 1.0 / 6) : std::nullopt;
  return argument && same(*argument, x);
}

Activation gated_activation(const Tape& tape, const Factors& factors, const array& x, const array& gate) {
  if (factors.scale == 0.5 && is_erf_gate(tape, gate, x)) return Activation::gelu;
  if (factors.scale == 0.5 && is_tanh_gate(tape, gate, x)) return Activation::gelu_tanh;
  if (factors.scale == 1 && is(gate, "Sigmoid") && same(operand(gate, 0), x)) return Activation::silu;
  if (factors.scale == 1 && is_hard_gate(gate, x)) return Activation::hard_swish;
  return Activation::none;
}

}  // namespace

void fuse_activations(Tape& tape) {
  tape.rewrite([&](const array& node) -> Match {
    if (!is_single_or_half(type_of(node))) return std::nullopt;
    if (const Match x = clipped(node, 6)) return fused::activate(*x, Activation::relu6);
    if (!is(node, "Multiply")) return std::nullopt;
    const Factors factors(tape, node);
    if (factors.terms.size() != 2) return std::nullopt;
    for (const int side : {0, 1}) {
      const array& x = factors.terms[side];
      const Activation kind = gated_activation(tape, factors, x, factors.terms[1 - side]);
      if (kind != Activation::none) return fused::activate(x, kind);
    }
    return std::nullopt;
  });
}

}  // namespace ortmlx::passes
