// Scatters and running totals, which fold values into their results one after another.
#include "backend/steps/primitives.h"

namespace ortmlx::steps {
namespace {

Type working_type(const Builder& builder, const array& node, Opcode combine) {
  return combine == Opcode::load ? builder.target().storage(type_of(node)) : domain_of(type_of(node));
}

View in_own_type(Builder& builder, const View& result, const array& node) {
  return result.type == builder.target().storage(type_of(node)) ? result : builder.dense(result, type_of(node));
}

View running_total(Builder& builder, const array& node) {
  const auto [kind, axis, backwards, inclusive] = state_of<mx::Scan>(node);
  const Opcode combine = kind == mx::Scan::Sum ? Opcode::Add : Opcode::Multiply;
  const View data = builder.dense(builder.view(node.inputs()[0]), working_type(builder, node, combine));
  const View result = builder.allocate(data.type, node.shape());
  const int64_t width = result.strides[axis];
  const int length = node.shape(axis);
  const ScanJob job{result.count() / (length * width), width, length, data.type, combine, backwards, inclusive};
  builder.emit({result, data}, builder.target().kernel(job));
  return in_own_type(builder, result, node);
}

Opcode combiner_of(mx::Scatter::ReduceType kind, bool of_truths) {
  switch (kind) {
    case mx::Scatter::Sum: return of_truths ? Opcode::Maximum : Opcode::Add;
    case mx::Scatter::Prod: return Opcode::Multiply;
    case mx::Scatter::Max: return Opcode::Maximum;
    case mx::Scatter::Min: return Opcode::Minimum;
    default: return Opcode::load;
  }
}

// The updates have the axes of the indices, then those of the data.
View scatter(Builder& builder, const array& node) {
  const auto [kind, axes] = state_of<mx::Scatter>(node);
  const Opcode combine = combiner_of(kind, node.dtype() == mx::bool_);
  const View data = builder.view(node.inputs()[0]);
  const View result = builder.allocate(working_type(builder, node, combine), node.shape());
  if (!builder.is_constant(data) && data.type == result.type && data.offset == 0 && data.is_dense()) {
    builder.offer_donor(result, data);
  }
  builder.copy(result, data);

  const View updates = builder.dense(builder.view(node.inputs().back()), result.type);
  View slices = result;
  slices.strides.insert(slices.strides.begin(), updates.rank() - result.rank(), 0);
  std::vector<View> operands{updates, slices};
  for (size_t i = 1; i + 1 < node.inputs().size(); ++i) {
    operands.push_back(wide_indices(builder, node.inputs()[i]));
    operands.back().strides.resize(updates.rank(), 0);
  }
  builder.emit(operands, builder.target().kernel(ScatterJob{gather_job(operands, result, axes), result.type, combine}));
  return in_own_type(builder, result, node);
}

}  // namespace

Scheduler find_accumulation(const array& node) {
  const std::string_view name = node.primitive().name();
  if (name == "CumSum" || name == "CumProd") return running_total;
  const bool is_scatter = name == "Scatter" || name.starts_with("Scatter ");
  return is_scatter && node.inputs().size() <= GatherJob::kMaxIndices + 2 ? scatter : nullptr;
}

}  // namespace ortmlx::steps
