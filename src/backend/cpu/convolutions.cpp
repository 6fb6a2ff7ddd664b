#include "backend/cpu/convolutions.h"

#include "backend/cpu/kernels/dispatch.h"
#include "backend/cpu/kernels/winograd.h"
#include "backend/cpu/products.h"
#include "backend/steps/primitives.h"

namespace ortmlx::cpu {
namespace {

using namespace steps;

// The input with zeros around it, channels last.
View padded(Builder& builder, const View& x, const Shape& before, const Shape& after) {
  const Axes order = channels_last(x.rank());
  Shape starts{0, 0};
  Shape shape = x.shape;
  for (size_t axis = 0; axis < before.size(); ++axis) {
    starts.push_back(before[axis]);
    shape[axis + 2] += before[axis] + after[axis];
  }
  if (shape == x.shape) return builder.dense(x, Type::f32, order);
  View result = builder.allocate(Type::f32, shape, order);
  builder.copy_padded(result, x, starts, builder.constant(weight_of(scalar(0, mx::float32))));
  return result;
}

// Each output position is a row of the left factor, read in place as one run for each tap. The operands are those
// of a MatrixJob, and the input has its padding.
Kernel direct_kernel(const fused::Conv& conv, const std::vector<View>& operands) {
  const auto& [window, groups, epilogue] = conv;
  const View& result = operands[0];
  const View& x = operands[1];
  const View& weights = operands[2];
  const int rank = x.rank();
  const int group_inputs = x.shape[1] / groups;
  const int group_outputs = result.shape[1] / groups;
  Strides positions = x.strides;
  Shape patch = window.kernel;
  Strides patch_strides;
  for (int axis = 0; axis < window.rank(); ++axis) {
    positions[axis + 2] *= window.strides[axis];
    patch_strides.push_back(x.strides[axis + 2] * window.dilations[axis]);
  }
  patch.push_back(group_inputs);
  patch_strides.push_back(1);
  const Loop<1> taps = make_loop<1>(patch, axis_range(0, rank - 1), {patch_strides});
  Axes row_axes = channels_last(rank);
  row_axes.pop_back();

  MatrixJob job = job_with(epilogue, group_outputs, result.shape[1], weights.type);
  job.batch = make_loop<4>({groups}, {0}, {{group_outputs}, {group_inputs}, {weights.strides[0]}, {group_outputs}});
  job.rows = make_loop<1>(result.shape, row_axes, {positions});
  job.run_length = taps.inner_stride(0) == 1 ? static_cast<int>(taps.inner_size()) : 1;
  for (int64_t tap = 0; tap < taps.count; tap += job.run_length) job.runs.push_back(taps.at(tap).of[0]);
  return make_kernel(job);
}

// Of one long signal, only the two ends need a padded copy. Returns false if it is not that.
bool convolve_in_three(Builder& builder, const fused::Conv& conv, const std::vector<View>& operands) {
  constexpr int64_t kFewestElements = 1 << 16;
  const fused::Window& window = conv.window;
  const View& x = operands[1];
  if (window.rank() != 1 || x.shape[0] != 1 || window.strides[0] != 1 || x.count() < kFewestElements ||
      x.shape[2] < 8 * window.span(0) || window.pads_before[0] >= window.span(0) ||
      window.overhang(0, x.shape[2]) >= window.span(0))
    return false;
  const View dense = builder.dense(x, Type::f32, channels_last(3));
  const auto reach = static_cast<int>(window.span(0)) - 1;
  const std::array cuts{0, window.pads_before[0], window.output[0] - window.overhang(0, x.shape[2]), window.output[0]};
  for (int part = 0; part < 3; ++part) {
    const int count = cuts[part + 1] - cuts[part];
    if (count == 0) continue;
    const int first = std::max(cuts[part] - window.pads_before[0], 0);
    std::vector<View> own = operands;
    own[1] = padded(builder, dense.narrowed(2, first, part == 1 ? count + reach : reach), {part == 0 ? count : 0},
                    {part == 2 ? count : 0});
    for (const int operand : {0, 4}) {
      if (own[operand]) own[operand] = own[operand].narrowed(2, cuts[part], count);
    }
    builder.emit(own, direct_kernel(conv, own));
  }
  return true;
}

// Returns false if that would not pay. With so many channels, no convolution of integers is done in floats, where it
// would have to be exact.
bool convolve_in_squares(Builder& builder, const fused::Conv& conv, std::vector<View> operands) {
  constexpr int kFewestChannels = 32;
  constexpr int kSquaresForWeights = 4;  // Transforming the weights costs as much as this many more would.
  const auto& [window, groups, epilogue] = conv;
  if (window.kernel != Shape{3, 3} || window.strides != Shape{1, 1} || window.dilations != Shape{1, 1} || groups != 1) {
    return false;
  }
  const Shape result = operands[0].shape;
  WinogradJob job{.batch = result[0],
                  .height = result[2],
                  .width = result[3],
                  .channels = operands[1].shape[1],
                  .columns = result[1],
                  .image_stride = 0,
                  .row_stride = 0,
                  .weight_type = operands[2].type,
                  .alpha = static_cast<float>(epilogue.alpha),
                  .activation = epilogue.activation};
  const int64_t direct = operands[0].count() / job.columns * job.kTaps;
  if (std::min(job.channels, 2 * job.columns) < kFewestChannels ||
      5 * job.kPoints * (job.squares() + kSquaresForWeights) > 4 * direct) {
    return false;
  }
  Shape after;
  for (const int axis : {0, 1}) {
    const int reach = round_up(window.output[axis], 2) + 2;
    after.push_back(std::max(reach - window.pads_before[axis] - operands[1].shape[axis + 2], 0));
  }
  operands[1] = padded(builder, operands[1], window.pads_before, after);
  job.image_stride = operands[1].strides[0];
  job.row_stride = operands[1].strides[2];
  if (job.blocks() < max_tasks()) {
    operands.push_back(
        builder.allocate(Type::f32, to_shape(std::array{job.blocks() * job.kPoints, job.point_plane()})));
  }
  builder.emit(operands, make_kernel(job, direct_kernel(conv, operands)));
  return true;
}

}  // namespace

View schedule_conv(Builder& builder, const array& node) {
  const fused::Conv& conv = *fused::as<fused::Conv>(node);
  const Arrays& inputs = node.inputs();
  const int rank = rank_of(node);

  // [groups, outputs, inputs, kernel...] as [groups, kernel..., inputs, outputs].
  Axes factor_order = axis_range(2, rank + 1);
  factor_order[0] = 0;
  factor_order.insert(factor_order.end(), {2, 1});
  std::vector<View> operands{
      builder.allocate(Type::f32, node.shape(), channels_last(rank)), builder.view(inputs[0]),
      pack(builder, builder.view(inputs[1]).split(0, node.shape(1) / conv.groups).permuted(factor_order), 1),
      builder.dense(builder.view(conv.epilogue.bias(inputs)), Type::f32),
      builder.dense(builder.view(conv.epilogue.residual(inputs)), Type::f32, channels_last(rank))};
  if (convolve_in_three(builder, conv, operands) || convolve_in_squares(builder, conv, operands)) return operands[0];

  Shape after;
  for (int axis = 0; axis < conv.window.rank(); ++axis)
    after.push_back(conv.window.overhang(axis, inputs[0].shape(axis + 2)));
  operands[1] = padded(builder, operands[1], conv.window.pads_before, after);
  builder.emit(operands, direct_kernel(conv, operands));
  return operands[0];
}

}  // namespace ortmlx::cpu
