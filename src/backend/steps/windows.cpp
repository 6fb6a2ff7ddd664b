// Pooling and depthwise convolution, which treat each channel alone.
#include "backend/steps/primitives.h"

namespace ortmlx::steps {
namespace {

constexpr int kSpatialAxes = 3;

WindowJob job_for(const Builder& builder, const array& node, const fused::Window& window, WindowJob::Kind kind) {
  const WindowShape shape = window_shape(node, window);
  const bool is_planar = builder.view(node.inputs()[0]).is_dense() && builder.target().prefers_planes(shape);
  return {shape, kind, builder.target().storage(type_of(node)), Activation::none, is_planar};
}

Axes order_of(const WindowJob& job, const array& node) { return job.is_planar ? Axes{} : channels_last(rank_of(node)); }

View pool(Builder& builder, const array& node) {
  const fused::Pool& spec = *fused::as<fused::Pool>(node);
  const WindowJob job = job_for(builder, node, spec.window, static_cast<WindowJob::Kind>(spec.kind));
  const View data = builder.dense(builder.view(node.inputs()[0]), job.type, order_of(job, node));
  const View result = builder.allocate(job.type, node.shape(), order_of(job, node));
  builder.emit({result, data}, builder.target().kernel(job));
  return result;
}

View depthwise_conv(Builder& builder, const array& node) {
  const fused::Conv& spec = *fused::as<fused::Conv>(node);
  const Arrays& inputs = node.inputs();
  WindowJob job = job_for(builder, node, spec.window, WindowJob::Kind::depthwise);
  job.activation = spec.epilogue.activation;
  const Axes order = order_of(job, node);
  Axes taps_first = axis_range(1, rank_of(node));
  taps_first.push_back(0);
  const View result = builder.allocate(job.type, node.shape(), order);
  builder.emit({result, builder.dense(builder.view(inputs[0]), job.type, order),
                builder.dense(builder.view(inputs[1]), job.type, job.is_planar ? Axes{} : taps_first),
                builder.dense(builder.view(spec.epilogue.bias(inputs)), job.type),
                builder.dense(builder.view(spec.epilogue.residual(inputs)), job.type, order)},
               builder.target().kernel(job));
  return result;
}

}  // namespace

WindowShape window_shape(const array& node, const fused::Window& window) {
  const array& input = node.inputs()[0];
  WindowShape shape{};
  shape.batch = input.shape(0);
  shape.channels = input.shape(1);
  for (int slot = 0; slot < kSpatialAxes; ++slot) {
    const int axis = slot - (kSpatialAxes - window.rank());
    const auto entry = [&](const Shape& values, int fallback) { return axis < 0 ? fallback : values[axis]; };
    shape.input[slot] = axis < 0 ? 1 : input.shape(axis + 2);
    shape.output[slot] = entry(window.output, 1);
    shape.kernel[slot] = entry(window.kernel, 1);
    shape.strides[slot] = entry(window.strides, 1);
    shape.dilations[slot] = entry(window.dilations, 1);
    shape.pads_before[slot] = entry(window.pads_before, 0);
    shape.pads_after[slot] = entry(window.pads_after, 0);
  }
  return shape;
}

Scheduler find_window(const array& node) {
  if (!is_single_or_half(type_of(node)) || rank_of(node) > kSpatialAxes + 2) return nullptr;
  if (is(node, fused::Pool::kName)) return pool;
  const auto* conv = fused::as<fused::Conv>(node);
  const bool is_depthwise =
      conv != nullptr && conv->groups > 1 && conv->groups == node.shape(1) && conv->groups == node.inputs()[0].shape(1);
  return is_depthwise ? depthwise_conv : nullptr;
}

}  // namespace ortmlx::steps
