#include "backend/steps/elementwise.h"
#include "backend/steps/primitives.h"
#include "fused/cached_attention.h"
#include "fused/projection.h"
#include "fused/quantized.h"
#include "fused/repeat.h"

namespace ortmlx::steps {
namespace {

View product(Builder& builder, const array& node) { return builder.target().product(builder, node); }

View conv(Builder& builder, const array& node) { return builder.target().conv(builder, node); }

Scheduler find_scheduler(const array& node, const Target& target) {
  if (const Scheduler found = find_movement(node)) return found;
  if (const Scheduler found = find_reduction(node)) return found;
  if (const Scheduler found = find_accumulation(node)) return found;
  if (const Scheduler found = find_window(node)) return found;
  if (is(node, fused::Product::kName) || is(node, fused::ByteProduct::kName))
    return target.has_product(node) ? product : nullptr;
  if (is(node, fused::Projection::kName)) return target.has_projection(node) ? product : nullptr;
  if (is(node, fused::Conv::kName)) return target.has_conv(node) ? conv : nullptr;
  return find_attention(node, target);
}

// The quantised weights that something other than the right side of a product reads.
NodeSet weights_to_unpack(const Tape& tape) {
  NodeSet found;
  const auto note = [&](const array& operand) {
    if (is(operand, fused::Dequantize::kName)) found.insert(operand.id());
  };
  for (const array& node : tape.nodes()) {
    const auto* projection = fused::as<fused::Projection>(node);
    for (const array& operand : node.inputs()) {
      const bool is_first = (projection != nullptr || is(node, fused::Product::kName)) && &operand == &node.inputs()[1];
      const bool is_second =
          projection != nullptr && projection->is_gated && &operand == &projection->second_factor(node.inputs());
      if (!is_first && !is_second) note(operand);
    }
  }
  std::ranges::for_each(tape.outputs(), note);
  return found;
}

void schedule_split(Builder& builder, const array& node) {
  const int axis = state_of<mx::Split>(node).second;
  int start = 0;
  for (const array& part : node.outputs()) {
    builder.bind(part, builder.view(node.inputs()[0]).narrowed(axis, start, part.shape(axis)));
    start += part.shape(axis);
  }
}

void schedule_with_mlx(Builder& builder, const array& node) {
  std::vector<View> operands;
  for (const array& output : node.outputs()) {
    builder.bind(output, operands.emplace_back(builder.allocate(type_of(output), output.shape())));
  }
  for (const array& input : node.inputs()) operands.push_back(builder.dense(builder.view(input), type_of(input)));
  builder.emit(operands, builder.target().mlx_kernel(node));
}

}  // namespace

Schedule schedule(Tape tape, Target& target, std::shared_ptr<Checks> checks) {
  const NodeSet unpacked = weights_to_unpack(tape);
  fused::expand(tape, [&](const array& node) {
    if (is(node, fused::Dequantize::kName)) return !unpacked.contains(node.id());
    return ElementwiseGroups::accepts(node) || find_scheduler(node, target) != nullptr || target.has_dense_kernel(node);
  });
  const ElementwiseGroups groups(tape);
  Builder builder(tape, target, std::move(checks));
  for (const array& node : tape.nodes()) {
    if (is(node, "Placeholder") || is(node, fused::Dequantize::kName)) continue;
    if (node.size() == 0 && node.siblings().empty()) {
      builder.bind(node, builder.allocate(type_of(node), node.shape()));
    } else if (groups.contains(node)) {
      groups.schedule(builder, node);
    } else if (const Scheduler scheduler = find_scheduler(node, target)) {
      builder.bind(node, scheduler(builder, node));
    } else if (is(node, fused::Repeat::kName)) {
      schedule_repeat(builder, node);
    } else if (is(node, fused::CachedAttention::kName)) {
      schedule_cached_attention(builder, node);
    } else if (is(node, "Split")) {
      schedule_split(builder, node);
    } else {
      schedule_with_mlx(builder, node);
    }
    if (tape.origins() != nullptr) builder.name_steps(node, *tape.origins());
  }
  return std::move(builder).finish();
}

}  // namespace ortmlx::steps
