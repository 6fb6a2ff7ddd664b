// Scaled dot-product attention.
#pragma once

#include "fused/fused.h"

namespace ortmlx::fused {

// softmax(scale * Q K' + mask) V. Inputs, with equal batch dimensions: Q [..., queries, depth],
// K [..., keys, depth], V [..., keys, width], and optionally an additive mask [..., queries, keys].
struct Attention {
  static constexpr auto kName = "Attention";
  double scale;
  // A row whose weights are not numbers, as when every key is masked out, gives zeros.
  bool zero_undefined_rows;

  array define(const Arrays& inputs) const;
  bool operator==(const Attention&) const = default;
};

}  // namespace ortmlx::fused
