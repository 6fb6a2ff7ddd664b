// Views, concatenation, padding, and gathers, plain and weighted.
#include "backend/steps/primitives.h"
#include "fused/blend.h"

namespace ortmlx::steps {
namespace {

const View& first_input(const Builder& builder, const array& node) { return builder.view(node.inputs()[0]); }

View constant(Builder& builder, const array& node) { return builder.constant(weight_of(node)); }

View broadcast(Builder& builder, const array& node) { return first_input(builder, node).broadcast(node.shape()); }

View transpose(Builder& builder, const array& node) {
  return first_input(builder, node).permuted(state_of<mx::Transpose>(node));
}

View reshape(Builder& builder, const array& node) {
  const View& input = first_input(builder, node);
  if (auto view = input.reshaped(node.shape())) return *view;
  return builder.dense(input, input.type).reshaped(node.shape()).value();
}

View slice(Builder& builder, const array& node) {
  const auto [starts, stops, steps] = state_of<mx::Slice>(node);
  View view = first_input(builder, node);
  for (int axis = 0; axis < view.rank(); ++axis) {
    view.offset += starts[axis] * view.strides[axis];
    view.strides[axis] *= steps[axis];
  }
  view.shape = node.shape();
  return view;
}

View as_strided(Builder& builder, const array& node) {
  const auto [shape, strides, offset] = state_of<mx::AsStrided>(node);
  const View input = builder.dense(first_input(builder, node), first_input(builder, node).type);
  return {input.buffer, input.type, shape, strides, input.offset + static_cast<int64_t>(offset)};
}

// Reads the same bits as another type of the same size.
View reinterpret(Builder& builder, const array& node) {
  View view = first_input(builder, node);
  const Type type = type_of(node.inputs()[0]);
  if (view.type != type) view = builder.dense(view, type);
  view.type = type_of(node);
  return view;
}

// In the layout of `like`, unless the caller wants it row-major or `like` has no layout of its own.
View allocate_like(Builder& builder, const array& node, const View& like) {
  if (builder.is_output(node)) return builder.allocate(type_of(node), node.shape());
  const bool spans_all =
      std::ranges::equal(like.compact().shape, node.shape(), [](int a, int b) { return (a > 1) == (b > 1); });
  return builder.allocate(builder.target().storage(type_of(node)), node.shape(),
                          spans_all ? like.memory_order() : Axes{});
}

View concatenate(Builder& builder, const array& node) {
  const int axis = state_of<mx::Concatenate>(node);
  const View result =
      allocate_like(builder, node, builder.view(*std::ranges::max_element(node.inputs(), {}, &array::size)));
  int start = 0;
  for (const array& part : node.inputs()) {
    builder.copy(result.narrowed(axis, start, part.shape(axis)), builder.view(part));
    start += part.shape(axis);
  }
  return result;
}

View pad(Builder& builder, const array& node) {
  const auto [axes, before, after] = state_of<mx::Pad>(node);
  const View& input = first_input(builder, node);
  Shape starts(node.ndim(), 0);
  for (size_t i = 0; i < axes.size(); ++i) starts[axes[i] < 0 ? axes[i] + input.rank() : axes[i]] = before[i];
  const View result = allocate_like(builder, node, input);
  builder.copy_padded(result, input, starts, builder.view(node.inputs()[1]));
  return result;
}

// The result has the axes of the indices, then those of the data.
View gather(Builder& builder, const array& node) {
  const Axes axes = state_of<mx::Gather>(node).first;
  // Slices that are read as often as there are any are worth making contiguous, for later readers too.
  if (const View& given = first_input(builder, node); node.ndim() > 0 && node.shape(-1) > 1 &&
                                                      !given.has_contiguous_rows() && !builder.is_constant(given) &&
                                                      std::cmp_greater_equal(node.size(), given.count())) {
    builder.bind(node.inputs()[0], builder.dense(given, given.type));
  }
  const View& data = first_input(builder, node);
  const int index_rank = rank_of(node) - data.rank();
  // MLX's take moves the indices' axes to where the indexed axis was, so put them there in memory.
  Axes order = axis_range(0, rank_of(node));
  std::rotate(order.begin(), order.begin() + index_rank, order.begin() + index_rank + (axes.empty() ? 0 : axes[0]));
  const View result = builder.allocate(data.type, node.shape(), order);

  View slices = data;
  slices.strides.insert(slices.strides.begin(), index_rank, 0);
  std::vector<View> operands{result, slices};
  for (size_t i = 1; i < node.inputs().size(); ++i) {
    operands.push_back(wide_indices(builder, node.inputs()[i]));
    operands.back().strides.resize(node.ndim(), 0);
  }
  builder.emit(operands, builder.target().kernel(gather_job(operands, data, axes)));
  return result;
}

View gather_axis(Builder& builder, const array& node) {
  const int axis = state_of<mx::GatherAxis>(node);
  const View& data = first_input(builder, node);
  const View result = builder.allocate(data.type, node.shape());
  View others = data;
  others.strides[axis] = 0;
  const std::vector<View> operands{result, others, wide_indices(builder, node.inputs()[1])};
  builder.emit(operands, builder.target().kernel(gather_job(operands, data, {axis})));
  return result;
}

View blend(Builder& builder, const array& node) {
  const Arrays& inputs = node.inputs();
  const View rows = builder.dense(builder.view(inputs[0]), builder.target().storage(type_of(inputs[0])));
  View result = builder.allocate(Type::f32, node.shape());
  builder.emit({result, rows, builder.dense(builder.view(inputs[1]), Type::i32),
                builder.dense(builder.view(inputs[2]), Type::f32)},
               builder.target().kernel(BlendJob{node.shape(0), inputs[1].shape(0), node.shape(1), rows.type}));
  return result;
}

}  // namespace

GatherJob gather_job(const std::vector<View>& operands, const View& data, const Axes& axes) {
  std::vector<Strides> strides;
  strides.reserve(operands.size());
  for (const View& operand : operands) strides.push_back(operand.strides);
  GatherJob job{};
  job.loop = make_loop<kMaxLoopOperands>(operands[0].shape, operands[0].memory_order(), strides);
  job.element_size = static_cast<int>(size_of(data.type));
  for (const int axis : axes) {
    job.axis_sizes[job.index_count] = data.shape[axis];
    job.axis_strides[job.index_count++] = data.strides[axis];
  }
  return job;
}

View wide_indices(Builder& builder, const array& indices) {
  const View& view = builder.view(indices);
  return view.type == Type::i64 ? view : builder.dense(view.compact(), Type::i64).broadcast(view.shape);
}

Scheduler find_movement(const array& node) {
  static const std::unordered_map<std::string_view, Scheduler> kSchedulers{
      {"Constant", constant}, {"Broadcast", broadcast},   {"Full", broadcast},          {"Transpose", transpose},
      {"Slice", slice},       {"AsStrided", as_strided},  {"Concatenate", concatenate}, {"Pad", pad},
      {"Gather", gather},     {"GatherAxis", gather_axis}};
  if (is_reshape(node)) return reshape;
  if (is(node, fused::Blend::kName)) return is_single_or_half(type_of(node.inputs()[0])) ? blend : nullptr;
  if (is(node, "View") && node.itemsize() == node.inputs()[0].itemsize()) return reinterpret;
  if (is(node, "Gather") && node.inputs().size() > GatherJob::kMaxIndices + 1) return nullptr;
  const auto found = kSchedulers.find(node.primitive().name());
  return found == kSchedulers.end() ? nullptr : found->second;
}

}  // namespace ortmlx::steps
