// Operations that slide a window over [N, C, spatial...] tensors. Their kernels keep channels last in
// memory, which costs nothing between two of them.
#pragma once

#include "fused/product.h"

namespace ortmlx::fused {

// One entry for each spatial axis. The last window may reach past `pads_after`.
struct Window {
  Shape kernel, strides, dilations, pads_before, pads_after, output;

  int rank() const { return static_cast<int>(kernel.size()); }
  int64_t span(int axis) const { return int64_t{kernel[axis] - 1} * dilations[axis] + 1; }

  // How far the windows reach past the end of an axis of `size` elements.
  int overhang(int axis, int size) const;

  Shape result_shape(int batch, int channels) const;

  // [N, C, output..., kernel...], with `fill` outside of x.
  array patches(const array& x, const array& fill) const;

  // A convolution as one matrix product of patches for each group.
  using Multiply = std::function<array(const array&, const array&)>;
  array convolve(const array& x, const array& weights, const array& fill, int groups, const Multiply& multiply) const;

  bool operator==(const Window&) const = default;
};

// Inputs: x, weights [M, C / groups, kernel...], then the epilogue's.
struct Conv {
  static constexpr auto kName = "Conv";
  Window window;
  int groups;
  Epilogue epilogue;

  array define(const Arrays& inputs) const;
  bool operator==(const Conv&) const = default;
};

array conv(const array& x, const array& weights, const std::optional<array>& bias, Window window, int groups);

struct Pool {
  static constexpr auto kName = "Pool";
  enum class Kind : uint8_t { max, mean, mean_with_padding };
  Window window;
  Kind kind;

  array define(const Arrays& inputs) const;
  bool operator==(const Pool&) const = default;
};

array pool(const array& x, Window window, Pool::Kind kind);

}  // namespace ortmlx::fused
