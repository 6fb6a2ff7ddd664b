#include "fused/statistics.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

// The argument of a mean over this one axis.
Match mean_of(const array& node, int axis) {
  const auto* mean = fused::as<fused::Mean>(node);
  return mean != nullptr && mean->axes == Axes{axis} ? Match(operand(node, 0)) : std::nullopt;
}

// With `axis` last, and back. Convolutions keep their channels last in memory, so for those neither moves anything.
array as_rows(const array& x, int axis) { return axis == rank_of(x) - 1 ? x : mx::moveaxis(x, axis, -1); }
array from_rows(const array& x, int axis) { return axis == rank_of(x) - 1 ? x : mx::moveaxis(x, -1, axis); }

// A norm that nothing else reads, and the axis of `node` that it runs along.
std::optional<std::pair<array, int>> private_norm(const Tape& tape, const array& node) {
  if (is_private(tape, node, fused::Norm::kName)) return std::pair(node, rank_of(node) - 1);
  if (!is_private(tape, node, "Transpose") || !is_private(tape, operand(node, 0), fused::Norm::kName))
    return std::nullopt;
  Axes order = state_of<mx::Transpose>(node);
  const auto last = std::ranges::find(order, rank_of(node) - 1);
  const auto axis = static_cast<int>(last - order.begin());
  order.erase(last);
  return std::ranges::is_sorted(order) ? std::optional(std::pair(operand(node, 0), axis)) : std::nullopt;
}

Match square_of(const array& node) {
  const bool squares = is(node, "Square") || (is(node, "Multiply") && same(operand(node, 0), operand(node, 1)));
  return squares ? Match(operand(node, 0)) : std::nullopt;
}

// x, given x - mean(x).
Match uncentered(const array& node, int axis) {
  if (!is(node, "Subtract")) return std::nullopt;
  const Match x = mean_of(unbroadcast(operand(node, 1)), axis);
  return x && same(*x, operand(node, 0)) ? x : std::nullopt;
}

// Matches x / deviation, where deviation is sqrt(mean(x * x) + epsilon).
Match normalised(const array& x, const array& deviation) {
  constexpr int kShortestMovedRow = 16;
  if (!is(deviation, "Sqrt") || !is(operand(deviation, 0), "Add")) return std::nullopt;
  const array& sum = operand(deviation, 0);
  for (const int side : {0, 1}) {
    const auto epsilon = scalar_value(operand(sum, 1 - side));
    const auto* mean = fused::as<fused::Mean>(operand(sum, side));
    if (!epsilon || mean == nullptr || mean->axes.size() != 1) continue;
    const int axis = mean->axes[0];
    const Match base = square_of(operand(operand(sum, side), 0));
    if (!base || base->shape() != x.shape() || deviation.ndim() != x.ndim()) continue;
    if (axis != rank_of(x) - 1 && x.shape(axis) < kShortestMovedRow) continue;
    // Exporters may compute x - mean(x) once for the variance and again for the quotient.
    const Match source = uncentered(x, axis);
    const Match base_source = uncentered(*base, axis);
    const bool centered = source && base_source && same(*source, *base_source);
    if (centered || same(*base, x)) {
      const array rows = as_rows(centered ? *source : x, axis);
      return from_rows(fused::make(fused::Norm{*epsilon, centered}, rows.shape(), {rows}), axis);
    }
  }
  return std::nullopt;
}

Match match_quotient(const array& node) {
  if (is(node, "Divide")) return normalised(operand(node, 0), unbroadcast(operand(node, 1)));
  if (!is(node, "Multiply")) return std::nullopt;
  for (const int side : {0, 1}) {
    const array& inverse = unbroadcast(operand(node, 1 - side));
    if (is(inverse, "Divide") && scalar_value(operand(inverse, 0)) == 1.0) {
      if (Match result = normalised(operand(node, side), operand(inverse, 1))) return result;
    }
  }
  return std::nullopt;
}

// Moves a per-column scale or bias into the norm before it.
Match absorb_affine(const Tape& tape, const array& node) {
  const bool scales = is(node, "Multiply");
  if (!scales && !is(node, "Add")) return std::nullopt;
  for (const int side : {0, 1}) {
    const auto found = private_norm(tape, operand(node, side));
    if (!found) continue;
    const auto& [source, axis] = *found;
    fused::Norm spec = *fused::as<fused::Norm>(source);
    if (spec.has_bias || (scales && spec.has_scale)) continue;
    const Match vector = as_vector_along(operand(node, 1 - side), axis);
    if (!vector) continue;
    (scales ? spec.has_scale : spec.has_bias) = true;
    Arrays inputs = source.inputs();
    inputs.push_back(*vector);
    return from_rows(fused::make(spec, source.shape(), std::move(inputs)), axis);
  }
  return std::nullopt;
}

// A norm between casts from and back to half precision is what a half-precision norm computes.
Match absorb_casts(const Tape& tape, const array& node) {
  if (!is(node, "AsType") || !is_private(tape, operand(node, 0), fused::Norm::kName)) return std::nullopt;
  const array& source = operand(node, 0);
  const array& wide = operand(source, 0);
  if (source.inputs().size() > 1 || !is_half(type_of(node)) || type_of(source) != Type::f32 || !is(wide, "AsType") ||
      operand(wide, 0).dtype() != node.dtype()) {
    return std::nullopt;
  }
  return fused::make(*fused::as<fused::Norm>(source), node.shape(), {operand(wide, 0)});
}

// The argument of a reduction along one axis, seen through the casts of half precision, and that axis.
std::optional<std::pair<array, int>> reduced_by(const array& node, std::string_view reduction) {
  const auto uncast = [](const array& x) {
    return is(x, "AsType") && is_float(type_of(operand(x, 0))) ? operand(x, 0) : x;
  };
  const array result = uncast(unbroadcast(node));
  if (!is(result, reduction) || state_of<mx::Reduce>(result).second.size() != 1) return std::nullopt;
  return std::pair(uncast(operand(result, 0)), state_of<mx::Reduce>(result).second[0]);
}

// Matches y - log(sum(exp(y))), where y = x - max(x). As written, it rounds small results to zero.
Match match_log_softmax(const array& node) {
  if (!is(node, "Subtract") || !is(operand(node, 0), "Subtract")) return std::nullopt;
  const array& shifted = operand(node, 0);
  const array& logarithm = unbroadcast(operand(node, 1));
  const auto sum = is(logarithm, "Log") ? reduced_by(operand(logarithm, 0), "Sum") : std::nullopt;
  const auto top = reduced_by(operand(shifted, 1), "Max");
  const bool matches = sum && top && sum->second == top->second && is(sum->first, "Exp") &&
                       sum->first.dtype() == node.dtype() && same(operand(sum->first, 0), shifted) &&
                       same(top->first, operand(shifted, 0));
  return matches ? Match(fused::log_softmax(top->first, top->second)) : std::nullopt;
}

}  // namespace

void fuse_norms(Tape& tape) {
  tape.rewrite([&](const array& node) -> Match {
    if (Match result = match_log_softmax(node)) return result;
    if (!is_single_or_half(type_of(node)) || node.ndim() == 0) return std::nullopt;
    if (Match result = match_quotient(node)) return result;
    if (Match result = absorb_affine(tape, node)) return result;
    return absorb_casts(tape, node);
  });
}

}  // namespace ortmlx::passes
