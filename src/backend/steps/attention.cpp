#include "fused/attention.h"

#include "backend/steps/primitives.h"

namespace ortmlx::steps {
namespace {

int alignment_for(const array& node, const Target& target) {
  return target.attention_alignment(type_of(node), node.inputs()[0].shape(-1), node.shape(-1));
}

View attention(Builder& builder, const array& node) {
  const fused::Attention& spec = *fused::as<fused::Attention>(node);
  const Arrays& inputs = node.inputs();
  const Type type = builder.target().storage(type_of(node));
  const int rank = rank_of(node);
  const int alignment = alignment_for(node, builder.target());

  // With the heads of one query side by side in memory, the usual merging of heads is a view.
  Axes order = axis_range(0, rank);
  if (rank > 3 && !builder.is_output(node)) std::swap(order[rank - 3], order[rank - 2]);
  std::vector<View> operands{builder.allocate(type, node.shape(), order)};
  for (const array& input : inputs) {
    const bool is_mask = operands.size() == AttentionJob::kMask;
    operands.push_back(builder.with_contiguous_rows(builder.view(input), type, is_mask ? 1 : alignment));
  }

  AttentionJob job{};
  std::vector<Strides> strides;
  for (const View& operand : operands) {
    job.row_strides[strides.size()] = operand.strides[rank - 2];
    strides.push_back(operand.strides);
  }
  job.heads = make_loop<AttentionJob::kOperands>(node.shape(), axis_range(0, rank - 2), strides);
  job.queries = node.shape(-2);
  job.keys = inputs[1].shape(-2);
  job.depth = inputs[0].shape(-1);
  job.width = node.shape(-1);
  job.type = type;
  job.scale = static_cast<float>(spec.scale);
  job.zero_undefined_rows = spec.zero_undefined_rows;
  builder.emit(operands, builder.target().kernel(job));
  return operands[0];
}

}  // namespace

Scheduler find_attention(const array& node, const Target& target) {
  const bool is_known = is(node, fused::Attention::kName) && is_single_or_half(type_of(node));
  return is_known && alignment_for(node, target) > 0 ? attention : nullptr;
}

}  // namespace ortmlx::steps
