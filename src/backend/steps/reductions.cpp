// Reductions, and the operations that normalise rows.
#include "backend/steps/primitives.h"
#include "fused/statistics.h"

namespace ortmlx::steps {
namespace {

using Kind = ReduceJob::Kind;

std::optional<Kind> reduction_kind(const array& node) {
  if (is(node, "Sum") || is(node, fused::Mean::kName)) return Kind::sum;
  if (is(node, "Prod")) return Kind::product;
  if (is(node, "Min") || is(node, "And")) return Kind::min;
  if (is(node, "Max") || is(node, "Or")) return Kind::max;
  return std::nullopt;
}

// Sorts the axes of `data` into those that `result` keeps and those that it reduces, each in memory order.
ReduceJob plan_reduction(const View& result, const View& data, Kind kind, double scale) {
  constexpr int64_t kShortRow = 8;
  Axes kept;
  Axes reduced;
  for (const int axis : data.memory_order()) (result.shape[axis] == data.shape[axis] ? kept : reduced).push_back(axis);
  ReduceJob job{make_loop<2>(data.shape, kept, {result.strides, data.strides}),
                make_loop<1>(data.shape, reduced, {data.strides}),
                kind,
                data.type,
                result.type,
                1,
                scale,
                false};
  const bool kept_is_closer = std::abs(job.kept.inner_stride(1)) < std::abs(job.reduced.inner_stride(0));
  job.along_kept = job.kept.inner_size() >= kShortRow && (kept_is_closer || job.reduced.count < kShortRow);
  return job;
}

void emit_reduction(Builder& builder, const View& result, const View& data, Kind kind, double scale) {
  ReduceJob job = plan_reduction(result, data, kind, scale);
  const int parts = builder.target().reduction_parts(job);
  if (parts == 1) return builder.emit({result, data}, builder.target().kernel(job));

  const auto count = static_cast<int>(result.count());
  const View partial = builder.allocate(domain_of(data.type), {parts, count});
  job.parts = parts;
  job.scale = 1;
  job.result_type = partial.type;
  builder.emit({partial, data}, builder.target().kernel(job));
  const View flat = View::dense(result.buffer, result.type, {1, count});
  builder.emit({flat, partial}, builder.target().kernel(plan_reduction(flat, partial, kind, scale)));
}

View reduce(Builder& builder, const array& node) {
  const array& input = node.inputs()[0];
  const Type type = type_of(node);
  const Type working = is_float(type) ? builder.target().storage(type) : domain_of(type);
  View data = builder.view(input);
  if (data.type != working) data = builder.dense(data.compact(), working, data.memory_order()).broadcast(data.shape);
  const View result = builder.allocate(working, node.shape(), builder.is_output(node) ? Axes{} : data.memory_order());
  const double scale =
      is(node, fused::Mean::kName) ? static_cast<double>(node.size()) / static_cast<double>(input.size()) : 1;
  emit_reduction(builder, result, data, reduction_kind(node).value(), scale);
  return is_float(type) ? result : builder.dense(result, type, result.memory_order());
}

View normalise_rows(Builder& builder, const array& node) {
  const Type type = builder.target().storage(type_of(node));
  const Arrays& inputs = node.inputs();
  const View data = builder.with_contiguous_rows(builder.view(inputs[0]), type);
  const View result = builder.allocate(type, node.shape());
  RowJob job{make_loop<2>(node.shape(), axis_range(0, rank_of(node) - 1), {result.strides, data.strides}),
             node.shape(-1), RowJob::Kind::softmax, type, 0};
  if (is(node, fused::LogSoftmax::kName)) job.kind = RowJob::Kind::log_softmax;
  View scale;
  View bias;
  if (const auto* norm = fused::as<fused::Norm>(node)) {
    job.kind = norm->centered ? RowJob::Kind::layer_norm : RowJob::Kind::rms_norm;
    job.epsilon = static_cast<float>(norm->epsilon);
    if (norm->has_scale) scale = builder.dense(builder.view(inputs[1]), type);
    if (norm->has_bias) bias = builder.dense(builder.view(inputs.back()), type);
  }
  builder.emit({result, data, scale, bias}, builder.target().kernel(job));
  return result;
}

}  // namespace

Scheduler find_reduction(const array& node) {
  // And and Or of anything but truth values would need a conversion first.
  if (reduction_kind(node) && (node.dtype() != mx::bool_ || node.inputs()[0].dtype() == mx::bool_)) return reduce;
  const auto* logarithmic = fused::as<fused::LogSoftmax>(node);
  const bool is_by_rows = is(node, "Softmax") || is(node, fused::Norm::kName) ||
                          (logarithmic != nullptr && logarithmic->axis == rank_of(node) - 1);
  return is_by_rows && is_single_or_half(type_of(node)) ? normalise_rows : nullptr;
}

}  // namespace ortmlx::steps
