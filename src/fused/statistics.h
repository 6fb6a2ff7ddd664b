// Means and normalisations. Half precision is computed in float32 and rounded once.
#pragma once

#include "fused/fused.h"

namespace ortmlx::fused {

// Keeps the reduced axes, with size 1.
struct Mean {
  static constexpr auto kName = "Mean";
  Axes axes;  // Ascending.

  array define(const Arrays& inputs) const;
  bool operator==(const Mean&) const = default;
};

// Of floats.
array mean(const array& x, Axes axes);

// Layer normalisation over the last axis, or RMS normalisation if not `centered`. Inputs: x, then the
// scale and the bias, each a vector, if present.
struct Norm {
  static constexpr auto kName = "Norm";
  double epsilon;
  bool centered;
  bool has_scale = false;
  bool has_bias = false;

  array define(const Arrays& inputs) const;
  bool operator==(const Norm&) const = default;
};

// Normalises over the axes from `axis` on. Scale and bias may have any shape that broadcasts to x's.
array norm(const array& x, int axis, const std::optional<array>& scale, const std::optional<array>& bias,
           double epsilon, bool centered);

// Along one axis.
struct LogSoftmax {
  static constexpr auto kName = "LogSoftmax";
  int axis;

  array define(const Arrays& inputs) const;
  bool operator==(const LogSoftmax&) const = default;
};

// Softmax along any axis.
array softmax(const array& x, int axis);
array log_softmax(const array& x, int axis);

}  // namespace ortmlx::fused
