#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

// The array of which `node` is one half along the last axis.
Match halved(const array& node, int which) {
  if (!is(node, "Slice")) return std::nullopt;
  const auto [starts, stops, steps] = state_of<mx::Slice>(node);
  const array& whole = operand(node, 0);
  const bool is_half = whole.shape(-1) == 2 * int64_t{node.shape(-1)} && whole.size() == 2 * node.size() &&
                       starts.back() == which * node.shape(-1) && steps == Shape(steps.size(), 1);
  return is_half ? Match(whole) : std::nullopt;
}

// x, given the concatenation of minus its second half and its first.
Match quarter_turned(const Tape& tape, const array& node) {
  if (!is_private(tape, node, "Concatenate") || node.inputs().size() != 2 ||
      state_of<mx::Concatenate>(node) != rank_of(node) - 1 || !is(operand(node, 0), "Negative")) {
    return std::nullopt;
  }
  const Match x = halved(operand(node, 1), 0);
  const Match again = halved(operand(operand(node, 0), 0), 1);
  return x && again && same(*x, *again) ? x : std::nullopt;
}

Match match_rotation(const Tape& tape, const array& node) {
  if (!is(node, "Add") || !is_float(type_of(node)) || node.size() == 0) return std::nullopt;
  for (const int side : {0, 1}) {
    const array& straight = operand(node, side);
    const array& turned = operand(node, 1 - side);
    if (tape.uses(straight) != 1 || tape.uses(turned) != 1) return std::nullopt;
    Match x;
    const Match sines = other_operand(
        turned, "Multiply", [&](const array& factor) { return (x = quarter_turned(tape, factor)).has_value(); });
    const Match cosines =
        sines ? other_operand(straight, "Multiply", [&](const array& factor) { return same(factor, *x); }) : sines;
    if (!cosines) continue;
    const int axis = rank_of(node) - 1;
    const auto halves = [&](const array& whole) { return split_axis(whole, axis, {2, node.shape(-1) / 2}); };
    const array signs = table(std::array{-1, 1}, {2, 1}, node.dtype());
    return mx::flatten(halves(*x) * halves(*cosines) + mx::flip(halves(*x), axis) * signs * halves(*sines), axis);
  }
  return std::nullopt;
}

}  // namespace

void fuse_rotations(Tape& tape) {
  tape.rewrite([&](const array& node) { return match_rotation(tape, node); });
}

}  // namespace ortmlx::passes
