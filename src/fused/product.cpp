#include "fused/product.h"

#include "fused/pointwise.h"

namespace ortmlx::fused {
namespace {

// MLX multiplies only floats, so sum exact terms, a bounded number at a time.
array integer_product(const array& a, const array& b) {
  constexpr int64_t kTermsAtOnce = int64_t{1} << 24;
  const int depth = a.shape(-1);
  const auto results = static_cast<int64_t>(a.size()) / depth * b.shape(-1);
  const auto step = static_cast<int>(std::clamp<int64_t>(kTermsAtOnce / results, 1, depth));
  Shape cuts;
  for (int64_t k = step; k < depth; k += step) cuts.push_back(static_cast<int>(k));
  const Arrays left = mx::split(mx::expand_dims(a, -1), cuts, -2);
  const Arrays right = mx::split(mx::expand_dims(b, -3), cuts, -2);
  array total = mx::sum(left[0] * right[0], -2);
  for (size_t i = 1; i < left.size(); ++i) total = total + mx::sum(left[i] * right[i], -2);
  return mx::astype(total, a.dtype());
}

Shape batch_of(const array& matrix) { return {matrix.shape().begin(), matrix.shape().end() - 2}; }

Shape with_matrix(Shape batch, int rows, int columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

template <class Spec>
array multiply(const Spec& spec, array a, array b, mx::Dtype dtype) {
  if (a.ndim() == 0 || b.ndim() == 0) reject("a factor of a matrix product cannot be a scalar");
  if (a.ndim() == 1) return mx::squeeze(multiply(spec, mx::expand_dims(a, 0), b, dtype), b.ndim() == 1 ? -1 : -2);
  if (b.ndim() == 1) return mx::squeeze(multiply(spec, a, mx::expand_dims(b, 1), dtype), -1);
  const int rows = a.shape(-2);
  const int depth = a.shape(-1);
  const int columns = b.shape(-1);
  if (depth != b.shape(-2)) reject("the inner dimensions ", depth, " and ", b.shape(-2), " differ");

  const Shape batch = mx::broadcast_shapes(batch_of(a), batch_of(b));
  const Shape shape = with_matrix(batch, rows, columns);
  if (depth == 0 || element_count(shape) == 0) return filled(shape, 0, dtype);
  a = mx::broadcast_to(a, with_matrix(batch, rows, depth));
  b = element_count(batch_of(b)) == 1 && (b.ndim() == 2 || element_count(batch) > 1)
          ? mx::reshape(b, {depth, columns})
          : mx::broadcast_to(b, with_matrix(batch, depth, columns));
  return make(spec, shape, {a, b}, dtype);
}

}  // namespace

std::optional<array> Epilogue::bias(const Arrays& inputs) const {
  return has_bias ? std::optional(inputs[2]) : std::nullopt;
}

std::optional<array> Epilogue::residual(const Arrays& inputs) const {
  return has_residual ? std::optional(inputs.back()) : std::nullopt;
}

array Epilogue::apply(const array& sums, const Arrays& inputs, int channel_axis) const {
  array y = widened(sums);
  if (alpha != 1) y = y * scalar_like(alpha, y);
  if (has_bias) {
    Shape per_channel(y.ndim(), 1);
    per_channel[channel_axis] = y.shape(channel_axis);
    y = y + mx::reshape(widened(inputs[2]), per_channel);
  }
  if (has_residual) y = y + widened(inputs.back());
  return mx::astype(activate(y, activation), inputs[0].dtype());
}

array Product::define(const Arrays& inputs) const {
  const array& a = inputs[0];
  const array& b = inputs[1];
  const auto sums = [&] {
    if (!is_float(type_of(a))) return integer_product(a, b);
    // Sums that alpha is about to shrink may not fit in half precision.
    return epilogue.alpha == 1 ? mx::matmul(a, b) : mx::matmul(widened(a), widened(b));
  };
  return epilogue.apply(sums(), inputs, rank_of(a) - 1);
}

array product(const array& a, const array& b, double alpha) {
  return multiply(Product{{.alpha = alpha}}, a, b, a.dtype());
}

array ByteProduct::define(const Arrays& inputs) const {
  constexpr int kExactTerms = 512;  // Sums of this many stay below 2^24, and so are exact in float32.
  Shape cuts;
  for (int64_t k = kExactTerms; k < inputs[0].shape(-1); k += kExactTerms) cuts.push_back(static_cast<int>(k));
  const Arrays left = mx::split(mx::astype(inputs[0], mx::float32), cuts, -1);
  const Arrays right = mx::split(mx::astype(inputs[1], mx::float32), cuts, -2);
  const auto part = [&](size_t i) { return mx::astype(product(left[i], right[i]), mx::int32); };
  array total = part(0);
  for (size_t i = 1; i < left.size(); ++i) total = total + part(i);
  return total;
}

array byte_product(const array& a, const array& b) {
  const int extra = a.ndim() > 0 && b.ndim() > 1 && a.shape(-1) == b.shape(-2) ? -a.shape(-1) & 3 : 0;
  const auto padded = [&](const array& x, int axis) {
    return extra == 0 ? x : mx::pad(x, {rank_of(x) + axis}, {0}, {extra}, scalar_like(0, x));
  };
  return multiply(ByteProduct{}, padded(a, -1), padded(b, -2), mx::int32);
}

array squared_distances(const array& a, const array& b) {
  const auto squares = [](const array& x) { return mx::sum(mx::square(x), 1); };
  return mx::maximum(product(a, mx::transpose(b), -2) + squares(b) + mx::expand_dims(squares(a), 1), scalar_like(0, a));
}

}  // namespace ortmlx::fused
