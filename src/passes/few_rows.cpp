#include "fused/projection.h"
#include "fused/quantized.h"
#include "fused/statistics.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

using fused::Projection;

// With more rows, arithmetic costs more than reading the weights does.
constexpr size_t kMostRows = 8;

std::optional<Projection> as_projection(const array& node) {
  if (const auto* projection = fused::as<Projection>(node)) return *projection;
  const auto* product = fused::as<fused::Product>(node);
  const bool fits = product != nullptr && is_half(type_of(node)) && operand(node, 1).ndim() == 2 &&
                    node.size() <= kMostRows * node.shape(-1);
  return fits ? std::optional(Projection{.epilogue = product->epilogue}) : std::nullopt;
}

array with_input(const array& node, const Projection& spec, const array& rows, const array& added) {
  Arrays inputs = node.inputs();
  inputs[0] = mx::reshape(rows, inputs[0].shape());
  inputs.insert(inputs.end() - (spec.epilogue.has_residual ? 1 : 0), added);
  return fused::make(spec, node.shape(), std::move(inputs));
}

bool are_stored_alike(const array& a, const array& b) {
  const auto* first = fused::as<fused::Dequantize>(a);
  const auto* second = fused::as<fused::Dequantize>(b);
  return a.shape() == b.shape() && (first == nullptr || second == nullptr ? first == second : *first == *second);
}

Match with_gate(const Tape& tape, const array& node) {
  if (!is(node, "Multiply")) return std::nullopt;
  for (const int side : {0, 1}) {
    const array& gate = before_reshapes(tape, operand(node, side));
    const array& other = before_reshapes(tape, operand(node, 1 - side));
    auto spec = as_projection(gate);
    if (spec && !spec->is_gated && as_projection(other) == Projection{} && tape.uses(gate) == 1 &&
        tape.uses(other) == 1 && same(unreshaped(operand(gate, 0)), unreshaped(operand(other, 0))) &&
        are_stored_alike(operand(gate, 1), operand(other, 1))) {
      spec->is_gated = true;
      return mx::reshape(with_input(gate, *spec, operand(gate, 0), operand(other, 1)), node.shape());
    }
  }
  return std::nullopt;
}

Match with_norm(const array& node) {
  auto spec = as_projection(node);
  if (!spec) return std::nullopt;
  const array& rows = unreshaped(operand(node, 0));
  const auto* norm = fused::as<fused::Norm>(rows);
  if (norm == nullptr || norm->centered || !norm->has_scale || norm->has_bias ||
      rows.shape(-1) != operand(node, 0).shape(-1)) {
    return std::nullopt;
  }
  spec->epsilon = norm->epsilon;
  return with_input(node, *spec, operand(rows, 0), operand(rows, 1));
}

}  // namespace

void fuse_few_rows(Tape& tape) {
  if (std::ranges::none_of(tape.nodes(), [](const array& node) { return as_projection(node).has_value(); })) return;
  tape.rewrite([&](const array& node) { return with_gate(tape, node); });
  tape.rewrite(with_norm);
}

}  // namespace ortmlx::passes
