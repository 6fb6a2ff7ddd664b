// Weighted sums of chosen rows: what is left of interpolating an image once its points are worked out.
#pragma once

#include "fused/fused.h"

namespace ortmlx::fused {

// Inputs: the rows [count, width], then int32 indices and their weights, both [taps, results]. A tap whose index is
// negative is left out, whatever its weight. The result has the type of the weights.
struct Blend {
  static constexpr auto kName = "Blend";

  array define(const Arrays& inputs) const;
  bool operator==(const Blend&) const = default;
};

}  // namespace ortmlx::fused
