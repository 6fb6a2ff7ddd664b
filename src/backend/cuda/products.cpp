#include "backend/cuda/products.h"

#include "backend/cuda/tuning.h"
#include "backend/steps/primitives.h"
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

// Puts the parts of quantised weights among the operands, and their format in the job.
void add_quantized_weights(Builder& builder, const array& weights, FewRowsJob& job, std::vector<View>& operands) {
  const fused::Dequantize& spec = *fused::as<fused::Dequantize>(weights);
  const Arrays& parts = weights.inputs();
  View codes = builder.dense(builder.view(parts[0]), Type::u8);
  if (codes.offset % kVectorBytes != 0)
    builder.copy(codes = builder.allocate(Type::u8, codes.shape), builder.view(parts[0]));
  operands[FewRowsJob::kCodes] = codes;
  job.right_is_constant = builder.is_constant(codes);
  for (size_t i = 1; i < parts.size(); ++i) {
    job.right_is_constant &=
        builder.is_constant(operands.emplace_back(builder.dense(builder.view(parts[i]), job.type)));
  }
  job.bits = spec.bits;
  job.block_shift = std::countr_zero<unsigned>(spec.block);
  job.blocks = parts[1].shape(1);
}

// Emits the product if it has few rows. Otherwise it leaves `operands` fit for a MatrixJob.
bool multiply_few_rows(Builder& builder, const array& node, std::vector<View>& operands) {
  const fused::Epilogue& epilogue = fused::as<fused::Product>(node)->epilogue;
  const View left = operands[FewRowsJob::kLeft];
  FewRowsJob job{left.strides[0],
                 0,
                 left.shape[0],
                 node.shape(-1),
                 left.shape[1],
                 16,
                 0,
                 0,
                 static_cast<float>(epilogue.alpha),
                 type_of(node),
                 epilogue.activation,
                 false};
  std::vector<View> own = operands;
  if (const View& right = operands[FewRowsJob::kCodes]) {
    job.right_stride = right.strides[0];
    job.right_is_constant = builder.is_constant(right);
  } else {
    add_quantized_weights(builder, node.inputs()[1], job, own);
  }
  if (Kernel kernel = make_kernel(job)) {
    builder.emit(own, std::move(kernel));
    return true;
  }
  if (job.bits < 16) {
    own[0] = builder.allocate(job.type, {job.columns, job.blocks << job.block_shift});
    builder.emit(own, make_unpacking_kernel(job));
    operands[FewRowsJob::kCodes] = own[0].narrowed(1, 0, job.depth);
  }
  return false;
}

bool reads_each_pixel_alone(const WindowShape& window) {
  return std::ranges::all_of(std::array{0, 1, 2}, [&](int axis) {
    return window.kernel[axis] == 1 && window.strides[axis] == 1 && window.input[axis] == window.output[axis] &&
           window.pads_before[axis] == 0;
  });
}

}  // namespace

View schedule_product(const Gpu& gpu, Builder& builder, const array& node) {
  const bool of_bytes = is(node, fused::ByteProduct::kName);
  const fused::Epilogue epilogue = of_bytes ? fused::Epilogue{} : fused::as<fused::Product>(node)->epilogue;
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
  Axes transposed = axis_range(0, batch_rank + 2);
  std::swap(transposed[batch_rank], transposed[batch_rank + 1]);
  View result = builder.allocate(type, node.shape());
  std::vector<View> operands{result,
                             left,
                             {},
                             builder.dense(builder.view(epilogue.bias(inputs)), type),
                             builder.dense(builder.view(epilogue.residual(inputs)), type)};
  View& right = operands[2];
  if (!is(inputs[1], fused::Dequantize::kName))
    right = with_aligned_rows(builder, builder.view(inputs[1]).permuted(transposed));
  if ((!right || (batch_rank == 0 && is_half(type))) && multiply_few_rows(builder, node, operands)) return result;

  MatrixJob job = job_with(epilogue, builder, right);
  job.batch = make_loop<4>(node.shape(), axis_range(0, batch_rank), {result.strides, left.strides, right.strides});
  job.rows = left.shape[batch_rank];
  job.columns = node.shape(-1);
  job.depth = left.shape.back();
  job.result_stride = job.columns;
  job.left_stride = left.strides[batch_rank];
  job.right_stride = right.strides[batch_rank];
  builder.emit(operands, of_bytes ? make_byte_kernel(job) : make_kernel(gpu, job));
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
