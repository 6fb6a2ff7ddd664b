// Conv and ConvTranspose.
#include "ops/registry.h"
#include "ops/slicing.h"
#include "ops/window_attributes.h"

namespace ortmlx::ops {
namespace {

Value checked_bias(const Inputs& in, int channels) {
  if (in.has(2) && in[2].shape() != Shape{channels}) reject("the bias must have shape [", channels, "]");
  return in.optional(2);
}

Lowering conv(const Node& node) {
  return [attributes = WindowAttributes(node), groups = node.count("group", 1)](const Inputs& in) {
    const array& weights = in[1];
    fused::Window window = attributes.for_convolution(in[0], weights, groups);
    return fused::conv(in[0], weights, checked_bias(in, weights.shape(0)), std::move(window), groups);
  };
}

// Follows each element along `axis` with `gaps` zeros.
array with_gaps(const array& x, int axis, int gaps) {
  return mx::flatten(pad_axis(mx::expand_dims(x, axis + 1), axis + 1, 0, gaps, scalar_like(0, x)), axis, axis + 1);
}

// A transposed convolution before any padding is removed. Output positions that are equal modulo the
// stride see the same taps, so one ordinary convolution computes each such phase as a channel of its own.
array spread(const array& x, const array& weights, const fused::Window& window, int groups) {
  const int rank = window.rank();
  const array zero = scalar_like(0, x);
  const Shape ones(rank, 1);
  fused::Window dense{{}, ones, ones, {}, {}, {}};
  // [groups, C, M, kernel...] becomes [groups, C, M, (taps, phases)...].
  array w = split_axis(weights, 0, {groups, -1});
  for (int i = 0; i < rank; ++i) {
    const int axis = 3 + 2 * i;
    const int64_t stride = window.strides[i];
    // A single phase needs no zeros between its taps.
    if (stride == 1) dense.dilations[i] = window.dilations[i];
    const int gaps = window.dilations[i] / dense.dilations[i] - 1;
    const int64_t length = round_up(int64_t{window.kernel[i] - 1} * (gaps + 1) + 1, stride);
    w = with_gaps(w, axis, gaps);
    w = mx::flip(split_axis(pad_axis(w, axis, 0, length - w.shape(axis), zero), axis, {-1, window.strides[i]}), axis);
    dense.kernel.push_back(w.shape(axis));
    dense.pads_before.push_back(to_size(dense.span(i) - 1));
    dense.output.push_back(to_size(x.shape(i + 2) + dense.span(i) - 1));
  }
  dense.pads_after = dense.pads_before;

  // Channels come last among the outputs, where the kernels keep them.
  Axes order{0};
  for (int i = 0; i < rank; ++i) order.push_back(4 + 2 * i);
  order.insert(order.end(), {2, 1});
  for (int i = 0; i < rank; ++i) order.push_back(3 + 2 * i);
  const array phased = fused::conv(x, mx::flatten(mx::transpose(w, order), 0, rank + 1), std::nullopt, dense, groups);

  Shape channels = window.strides;
  channels.insert(channels.begin(), groups);
  channels.push_back(weights.shape(1));
  Axes interleaved{0};
  std::vector<int64_t> shape{x.shape(0)};
  for (int i = 0; i < rank; ++i) {
    interleaved.insert(interleaved.end(), {3 + rank + i, 2 + i});
    shape.push_back(int64_t{dense.output[i]} * window.strides[i]);
  }
  interleaved.insert(interleaved.end(), {1, 2 + rank});
  shape.push_back(int64_t{groups} * weights.shape(1));
  return mx::moveaxis(mx::reshape(mx::transpose(split_axis(phased, 1, channels), interleaved), to_shape(shape)), -1, 1);
}

Lowering conv_transpose(const Node& node) {
  return [attributes = WindowAttributes(node), groups = node.count("group", 1),
          extra = to_shape(node.integers("output_padding")),
          asked = to_shape(node.integers("output_shape"))](const Inputs& in) {
    const array& x = in[0];
    const array& weights = in[1];
    fused::Window window = attributes.given(x, kernel_of(weights));
    const int rank = window.rank();
    if (x.shape(1) != weights.shape(0) || x.shape(1) % groups != 0) {
      reject("the channels of input and weights do not match in ", groups, " group(s)");
    }
    if ((!extra.empty() && std::ssize(extra) != rank) || (!asked.empty() && std::ssize(asked) < rank)) {
      reject("output_padding and output_shape need one entry for each spatial axis");
    }
    std::vector<int64_t> sizes;
    std::vector<int64_t> skipped;
    for (int i = 0; i < rank; ++i) {
      const int64_t size = x.shape(i + 2);
      const int64_t full = (size - 1) * window.strides[i] + window.span(i) + (extra.empty() ? 0 : extra[i]);
      const bool is_automatic = !asked.empty() || attributes.keeps_size();
      const int64_t wanted = asked.empty() ? size * window.strides[i] : asked[asked.size() - rank + i];
      sizes.push_back(is_automatic ? wanted : full - window.pads_before[i] - window.pads_after[i]);
      skipped.push_back(is_automatic ? attributes.leading_share(std::max<int64_t>(full - wanted, 0))
                                     : window.pads_before[i]);
    }
    window.output = to_shape(sizes);
    const Shape shape = window.result_shape(x.shape(0), weights.shape(1) * groups);
    array y = filled(shape, 0, x.dtype());
    if (x.size() > 0 && y.size() > 0) {
      y = x;
      for (int i = 0; i < rank; ++i) {
        if (x.shape(i + 2) == 1) window.strides[i] = 1;
        // Zeros go between the elements if they would be fewer than between the taps.
        if (window.strides[i] > 1 && window.dilations[i] > window.strides[i]) {
          y = with_gaps(y, i + 2, std::exchange(window.strides[i], 1) - 1);
        }
      }
      y = spread(y, weights, window, groups);
      for (int i = 0; i < rank; ++i) {
        y = pad_axis(y, i + 2, -skipped[i], sizes[i] + skipped[i] - y.shape(i + 2), scalar_like(0, y));
      }
    }
    const Value bias = checked_bias(in, shape[1]);
    return bias ? y + mx::expand_dims(*bias, axis_range(1, rank + 1)) : y;
  };
}

}  // namespace

void declare_convolutions(Registry& op) {
  op("Conv").build(conv);
  op("ConvTranspose").build(conv_transpose);
}

}  // namespace ortmlx::ops
