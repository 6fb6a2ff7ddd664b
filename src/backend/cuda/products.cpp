#include "backend/cuda/products.h"

#include "backend/cuda/tuning.h"
#include "backend/steps/primitives.h"
#include "fused/projection.h"
#include "fused/quantized.h"

namespace ortmlx::cuda {
namespace {

using namespace steps;

// A copy of `view` in which the last `row_axes` axes make a row, padded to whole vectors.
View with_padded_rows(Builder& builder, const View& view, int row_axes) {
  const auto split = view.shape.end() - row_axes;
  const Shape row(split, view.shape.end());
  Shape padded(view.shape.begin(), split);
  padded.push_back(to_shape(std::array{round_up<int64_t>(element_count(row), vector_length(view.type))})[0]);
  const View whole = View::dense(-1, view.type, padded);
  View to = View::dense(-1, view.type, row);
  to.shape = view.shape;
  to.strides.insert(to.strides.begin(), whole.strides.begin(), whole.strides.end() - 1);
  return builder.assemble(whole, {{to, view}});
}

// The same elements with contiguous rows that start at whole vectors.
View with_aligned_rows(Builder& builder, const View& view) {
  // cuBLAS computes float64, and wants a single stride from one matrix to the next.
  if (view.type == Type::f64) return builder.dense(view, view.type);
  if (view.has_aligned_rows(vector_length(view.type))) return view;
  View distinct = view.compact();
  // A copy of a broadcast weight depends on the signature, so it must not become a weight itself.
  if (distinct.shape.back() != view.shape.back()) {
    distinct.shape.back() = view.shape.back();
    distinct = builder.dense(distinct, view.type);
  }
  return with_padded_rows(builder, distinct, 1).narrowed(view.rank() - 1, 0, view.shape.back()).broadcast(view.shape);
}

MatrixJob job_with(const fused::Epilogue& epilogue, const Builder& builder, const View& right) {
  MatrixJob job{};
  job.alpha = epilogue.alpha;
  job.type = right.type;
  job.activation = epilogue.activation;
  job.has_bias = epilogue.has_bias;
  job.has_residual = epilogue.has_residual;
  job.right_is_constant = builder.is_constant(right);
  return job;
}

// For channels that do not fill whole vectors. Afterwards the window has one tap along its last axis.
View unfolded(Builder& builder, const View& x, WindowShape& window, int groups) {
  const int padded =
      to_shape(std::array{round_up<int64_t>(int64_t{window.kernel[2]} * window.channels, vector_length(x.type))})[0];
  UnfoldJob job{window, {x.strides[0], x.strides[1]}, groups, padded, x.type};
  std::copy_backward(x.strides.begin() + 2, x.strides.end(), std::end(job.strides));
  View result =
      builder.allocate(x.type, {window.batch, window.input[0], window.input[1], window.output[2], groups, padded});
  builder.emit({result, x}, make_kernel(job));
  window.channels = padded;
  window.input[2] = window.output[2];
  window.kernel[2] = window.strides[2] = window.dilations[2] = 1;
  window.pads_before[2] = window.pads_after[2] = 0;
  return result;
}

fused::Projection spec_of(const array& node) {
  if (const auto* product = fused::as<fused::Product>(node)) return {.epilogue = product->epilogue};
  return is(node, fused::Projection::kName) ? *fused::as<fused::Projection>(node) : fused::Projection{};
}

// Without what depends on layouts.
FewRowsJob few_rows_job(const array& node) {
  const fused::Projection spec = spec_of(node);
  FewRowsJob job{};
  job.columns = node.shape(-1);
  job.rows = to_size(static_cast<int64_t>(node.size()) / job.columns);
  job.depth = node.inputs()[0].shape(-1);
  job.alpha = static_cast<float>(spec.epilogue.alpha);
  job.epsilon = static_cast<float>(spec.epsilon.value_or(0));
  job.type = type_of(node);
  job.activation = spec.epilogue.activation;
  job.is_normed = spec.epsilon.has_value();
  job.is_gated = spec.is_gated;
  if (const auto* format = fused::as<fused::Dequantize>(node.inputs()[1])) {
    job.bits = format->bits;
    job.block_shift = std::countr_zero<unsigned>(format->block);
    job.blocks = node.inputs()[1].inputs()[1].shape(1);
  }
  return job;
}

// A copy, unless `view` is dense and starts at a whole vector.
View dense_and_aligned(Builder& builder, const View& view, Type type) {
  View result = builder.dense(view, type);
  if (result.offset % vector_length(type) != 0) builder.copy(result = builder.allocate(type, view.shape), view);
  return result;
}

// As [..., columns, depth].
View right_factor(Builder& builder, const array& factor) {
  Axes transposed = axis_range(0, rank_of(factor));
  std::swap(transposed[rank_of(factor) - 2], transposed.back());
  return with_aligned_rows(builder, builder.view(factor).permuted(transposed));
}

// Adds the weights and the norm's scale to the operands, and their layout to the job.
void add_weights(Builder& builder, const array& node, FewRowsJob& job, std::vector<View>& operands) {
  const fused::Projection spec = spec_of(node);
  operands.resize(FewRowsJob::kOperands);
  const auto add_factor = [&](int first, const array& factor) {
    if (!job.is_quantized()) {
      operands[first] = right_factor(builder, factor);
      job.right_strides[first == FewRowsJob::kRight ? 0 : 1] = operands[first].strides[0];
      return;
    }
    const Arrays& parts = factor.inputs();
    operands[first] = dense_and_aligned(builder, builder.view(parts[0]), Type::u8);
    for (size_t i = 1; i < parts.size(); ++i) operands[first + i] = builder.dense(builder.view(parts[i]), job.type);
  };
  add_factor(FewRowsJob::kRight, node.inputs()[1]);
  if (job.is_gated) add_factor(FewRowsJob::kSecondRight, spec.second_factor(node.inputs()));
  if (job.is_normed) {
    operands[FewRowsJob::kNormScale] = dense_and_aligned(builder, builder.view(spec.scale(node.inputs())), job.type);
  }
  job.right_is_constant = std::all_of(operands.begin() + FewRowsJob::kNormScale, operands.end(),
                                      [&](const View& view) { return !view || builder.is_constant(view); });
}

bool reads_each_pixel_alone(const WindowShape& window) {
  return std::ranges::all_of(std::array{0, 1, 2}, [&](int axis) {
    return window.kernel[axis] == 1 && window.strides[axis] == 1 && window.input[axis] == window.output[axis] &&
           window.pads_before[axis] == 0;
  });
}

}  // namespace

bool has_projection(const array& node) { return has_tiles(few_rows_job(node)); }

View schedule_product(const Gpu& gpu, Builder& builder, const array& node) {
  const fused::Epilogue epilogue = spec_of(node).epilogue;
  const Arrays& inputs = node.inputs();
  const Type type = type_of(node);
  const int batch_rank = rank_of(inputs[1]) - 2;
  View left = builder.view(inputs[0]);
  if (batch_rank == 0) {
    const int depth = left.shape.back();
    const Shape flat = to_shape(std::array<int64_t, 2>{left.count() / depth, depth});
    if (!left.reshaped(flat)) left = builder.dense(left, left.type);
    left = left.reshaped(flat).value();
  }
  left = with_aligned_rows(builder, left);
  View result = builder.allocate(type, node.shape());
  const View bias = builder.dense(builder.view(epilogue.bias(inputs)), type);
  const View residual = builder.dense(builder.view(epilogue.residual(inputs)), type);

  View right;
  FewRowsJob few = batch_rank == 0 ? few_rows_job(node) : FewRowsJob{};
  if (batch_rank == 0 && (few.is_quantized() || has_tiles(few) || suits_warps(few))) {
    std::vector<View> operands{result, left, bias, residual};
    few.left_stride = left.strides[0];
    add_weights(builder, node, few, operands);
    if (has_tiles(few) || suits_warps(few)) {
      builder.emit(operands, has_tiles(few) ? make_tile_kernel(gpu, few) : make_warp_kernel(few));
      return result;
    }
    operands[0] = builder.allocate(type, {few.columns, few.blocks << few.block_shift});
    builder.emit(operands, make_unpacking_kernel(few));
    right = operands[0].narrowed(1, 0, few.depth);
  } else {
    right = right_factor(builder, inputs[1]);
  }

  MatrixJob job = job_with(epilogue, builder, right);
  job.batch = make_loop<4>(node.shape(), axis_range(0, batch_rank), {result.strides, left.strides, right.strides});
  job.rows = left.shape[batch_rank];
  job.columns = node.shape(-1);
  job.depth = left.shape.back();
  job.result_stride = job.columns;
  job.left_stride = left.strides[batch_rank];
  job.right_stride = right.strides[batch_rank];
  builder.emit({result, left, right, bias, residual},
               is(node, fused::ByteProduct::kName) ? make_byte_kernel(job) : make_kernel(gpu, job));
  return result;
}

View schedule_conv(const Gpu& gpu, Builder& builder, const array& node) {
  const auto& [spec_window, groups, epilogue] = *fused::as<fused::Conv>(node);
  const Arrays& inputs = node.inputs();
  const Type type = type_of(node);
  const Axes order = channels_last(rank_of(node));
  WindowShape window = window_shape(node, spec_window);
  window.channels /= groups;

  View x = builder.view(inputs[0]);
  View weights = builder.view(inputs[1]).permuted(order);
  if (window.channels % vector_length(type) == 0) {
    x = with_aligned_rows(builder, builder.dense(x, type, order).permuted(order));
    weights = with_aligned_rows(builder, builder.dense(weights, type));
  } else {
    // The padding of the weights meets the zeros of the unfolded input, and must be zero too.
    x = unfolded(builder, x, window, groups);
    weights = with_padded_rows(builder, weights, 2);
    if (!builder.is_constant(weights)) {
      const int used = spec_window.kernel.back() * inputs[1].shape(1);
      const View margin = weights.narrowed(weights.rank() - 1, used, window.channels - used);
      builder.copy(margin, builder.constant(weight_of(scalar(0, node.dtype()))).broadcast(margin.shape));
    }
  }
  View result = builder.allocate(type, node.shape(), order);

  MatrixJob job = job_with(epilogue, builder, weights);
  const Shape sizes = to_shape(std::array{result.count() / node.shape(1), weights.count() / node.shape(1)});
  job.rows = sizes[0];
  job.depth = sizes[1];
  job.columns = node.shape(1) / groups;
  job.result_stride = node.shape(1);
  job.left_stride = int64_t{window.channels} * groups;
  job.right_stride = job.depth;
  job.batch =
      make_loop<4>({groups}, {0}, {{job.columns}, {window.channels}, {job.columns * job.right_stride}, {job.columns}});
  job.windowed = !reads_each_pixel_alone(window);
  job.window = window;
  builder.emit({result, x, weights, builder.dense(builder.view(epilogue.bias(inputs)), type),
                builder.dense(builder.view(epilogue.residual(inputs)), type, order)},
               make_kernel(gpu, job));
  return result;
}

}  // namespace ortmlx::cuda
