// The positions of the greatest or least elements of each row.
#pragma once

#include "fused/fused.h"

namespace ortmlx::fused {

// As int64, best first. Of equal elements the earlier comes first, and NaN counts as the greatest.
struct TopPositions {
  static constexpr auto kName = "TopPositions";
  int count;
  bool largest;

  array define(const Arrays& inputs) const;
  bool operator==(const TopPositions&) const = default;
};

array top_positions(const array& x, int count, bool largest);

}  // namespace ortmlx::fused
