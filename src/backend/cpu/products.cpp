#include "backend/cpu/products.h"

#include "backend/steps/primitives.h"
#include "fused/quantized.h"

namespace ortmlx::cpu {
namespace {

using namespace steps;

// Bytes as floats, each made of four neighbours along `axis`.
View in_fours(Builder& builder, const View& bytes, int axis) {
  Axes order = axis_range(0, bytes.rank() + 1);
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  View view = builder.with_contiguous_rows(bytes.split(axis, 4).permuted(order), bytes.type, 4);
  view.shape.pop_back();
  view.strides.pop_back();
  for (int64_t& stride : view.strides) stride /= 4;
  view.offset /= 4;
  view.type = Type::f32;
  return view;
}

// Quantisers commonly keep weights to 7 bits.
bool has_small_bytes(const array& factor) {
  const WeightPtr weight = viewed_weight(factor);
  return weight && *weight->form("has small bytes", [&] {
    const Bytes bytes = weight->bytes();
    const std::span values(reinterpret_cast<const int8_t*>(bytes.get()), weight->size());
    return std::make_shared<bool>(std::ranges::all_of(values, [](int8_t x) { return std::abs(x) <= 64; }));
  });
}

// Integers and float64.
View schedule_exact_product(Builder& builder, const array& node) {
  const Type type = domain_of(type_of(node));
  const View a = builder.with_contiguous_rows(builder.view(node.inputs()[0]), type);
  Shape b_shape = node.shape();
  b_shape[a.rank() - 2] = a.shape.back();
  const View b = builder.with_contiguous_rows(builder.view(node.inputs()[1]), type).broadcast(b_shape);
  const View result = builder.allocate(type, node.shape());
  const ExactProductJob job{
      make_loop<3>(node.shape(), axis_range(0, a.rank() - 2), {result.strides, a.strides, b.strides}),
      node.shape(-2),
      a.shape.back(),
      node.shape(-1),
      a.strides[a.rank() - 2],
      b.strides[a.rank() - 2],
      type,
      fused::as<fused::Product>(node)->epilogue.alpha};
  builder.emit({result, a, b}, make_kernel(job));
  return builder.dense(result, type_of(node));
}

View schedule_quantized_product(Builder& builder, const array& node) {
  const fused::Epilogue& epilogue = fused::as<fused::Product>(node)->epilogue;
  const Arrays& inputs = node.inputs();
  const fused::Dequantize& spec = *fused::as<fused::Dequantize>(inputs[1]);
  const Arrays& parts = inputs[1].inputs();
  const int width = QuantizedJob::kPanelVectors * panel_shape().lanes;
  const auto in_panels = [&](const View& rows) {
    return pack(builder, rows.permuted({1, 0}), 0, {width, width}, /*widens=*/true);
  };
  const View left = builder.with_contiguous_rows(builder.view(inputs[0]), Type::f32);
  const QuantizedJob job{make_loop<1>(left.shape, axis_range(0, left.rank() - 1), {left.strides}),
                         node.shape(-1),
                         spec.depth,
                         spec.bits,
                         spec.block,
                         parts[1].shape(1),
                         spec.allows_bytes,
                         static_cast<float>(epilogue.alpha),
                         epilogue.activation};
  View result = builder.allocate(Type::f32, node.shape());
  builder.emit({result, left, in_panels(in_fours(builder, builder.view(parts[0]), 1)),
                builder.dense(builder.view(epilogue.bias(inputs)), Type::f32),
                builder.dense(builder.view(epilogue.residual(inputs)), Type::f32), in_panels(builder.view(parts[1])),
                parts.size() > 2 ? in_panels(builder.view(parts[2])) : View{},
                builder.allocate(Type::f32, to_shape(std::array{job.rows.count, job.prepared_length()}))},
               make_kernel(job));
  return result;
}

}  // namespace

View pack(Builder& builder, const View& factor, int batch_rank, PanelShape panels, bool widens) {
  const auto [lanes, panel] = panels;
  View source = factor;
  for (int axis = 0; axis < batch_rank; ++axis) source.shape[axis] = factor.compact().shape[axis];
  const int last = source.rank() - 1;
  const int columns = source.shape[last];
  const Shape batch(source.shape.begin(), source.shape.begin() + batch_rank);
  const int64_t depth = element_count({source.shape.begin() + batch_rank, source.shape.end() - 1});

  Shape shape = batch;
  shape.push_back(to_shape(std::array{depth})[0]);
  shape.push_back(round_up(columns, lanes));
  const View whole = View::dense(-1, builder.is_constant(source) && !widens ? source.type : Type::f32, shape);

  std::vector<Builder::Piece> pieces;
  const int full = columns / panel * panel;
  for (const auto& [start, count, width] :
       {std::tuple(0, full, panel), std::tuple(full, columns - full, columns - full)}) {
    if (count == 0) continue;
    const View from = source.narrowed(last, start, count).split(last, width);
    View to{-1, whole.type, from.shape, Strides(from.rank(), 1), start * depth};
    int64_t stride = round_up(width, lanes);
    for (int axis = last - 1; axis >= batch_rank; stride *= from.shape[axis--]) to.strides[axis] = stride;
    to.strides[last] = stride;
    std::copy_n(whole.strides.begin(), batch_rank, to.strides.begin());
    pieces.push_back({to, from});
  }
  View packed = builder.assemble(whole, std::move(pieces));
  for (int axis = 0; axis < batch_rank; ++axis) packed.strides[axis] *= batch[axis] > 1 ? 1 : 0;
  return packed;
}

MatrixJob job_with(const fused::Epilogue& epilogue, int columns, int result_stride, Type factor_type) {
  MatrixJob job{};
  job.columns = columns;
  job.result_stride = result_stride;
  job.factor_type = factor_type;
  job.alpha = static_cast<float>(epilogue.alpha);
  job.activation = epilogue.activation;
  return job;
}

View schedule_product(Builder& builder, const array& node) {
  if (is(node.inputs()[1], fused::Dequantize::kName)) return schedule_quantized_product(builder, node);
  const bool of_bytes = is(node, fused::ByteProduct::kName);
  if (!of_bytes && !is_single_or_half(type_of(node))) return schedule_exact_product(builder, node);
  const fused::Epilogue epilogue = of_bytes ? fused::Epilogue{} : fused::as<fused::Product>(node)->epilogue;
  const Arrays& inputs = node.inputs();
  const int batch_rank = rank_of(inputs[1]) - 2;
  const View& left = builder.view(inputs[0]);
  const View& right = builder.view(inputs[1]);
  const View a = of_bytes ? in_fours(builder, left, left.rank() - 1) : builder.with_contiguous_rows(left, Type::f32);
  const View factor = of_bytes ? in_fours(builder, right, batch_rank) : right;
  const bool is_read_in_place = !builder.is_constant(factor) && factor.type == Type::f32 &&
                                factor.has_contiguous_rows() && factor.strides[batch_rank] != 0;
  const View b = is_read_in_place ? factor : pack(builder, factor, batch_rank);
  const View result = builder.allocate(of_bytes ? Type::i32 : Type::f32, node.shape());

  MatrixJob job = job_with(epilogue, node.shape(-1), node.shape(-1), b.type);
  job.batch = make_loop<4>(node.shape(), axis_range(0, batch_rank), {result.strides, a.strides, b.strides});
  job.rows = make_loop<1>(node.shape(), axis_range(batch_rank, rank_of(node) - 1), {a.strides});
  job.unpacked_stride = is_read_in_place ? b.strides[batch_rank] : 0;
  job.runs = {0};
  job.run_length = a.shape.back();
  job.of_bytes = of_bytes;
  job.has_small_bytes = of_bytes && has_small_bytes(inputs[1]);
  builder.emit({result, a, b, builder.dense(builder.view(epilogue.bias(inputs)), Type::f32),
                builder.dense(builder.view(epilogue.residual(inputs)), Type::f32)},
               make_kernel(job));
  return result;
}

}  // namespace ortmlx::cpu
