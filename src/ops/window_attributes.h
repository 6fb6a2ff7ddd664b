// The attributes that convolutions and pooling share, and the windows that they describe.
#pragma once

#include "fused/window.h"
#include "graph/graph.h"

namespace ortmlx::ops {

// The spatial part of a convolution's weights.
Shape kernel_of(const array& weights);

class WindowAttributes {
 public:
  explicit WindowAttributes(const Node& node);

  const Shape& kernel() const { return kernel_; }
  bool keeps_size() const { return auto_pad_.starts_with("SAME"); }

  // The attributes as given, for an input and a kernel of matching rank. The output is left empty.
  fused::Window given(const array& x, const Shape& kernel) const;

  // With automatic padding applied and the output's size worked out.
  fused::Window over(const array& x, const Shape& kernel) const;

  // The same for the kernel of `weights`, having checked their channels.
  fused::Window for_convolution(const array& x, const array& weights, int groups) const;

  // The part of `total` padding that goes before the data.
  int64_t leading_share(int64_t total) const;

 private:
  std::string auto_pad_;
  bool ceil_mode_;
  Shape kernel_, strides_, dilations_, pads_;
};

}  // namespace ortmlx::ops
