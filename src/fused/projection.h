// A product of a few rows together with its neighbours, as a decoder has them at each token.
#pragma once

#include "fused/product.h"

namespace ortmlx::fused {

// A Product with a right factor of rank 2. The second factor and the scale come before the residual in its inputs.
struct Projection {
  static constexpr auto kName = "Projection";
  Epilogue epilogue{};
  bool is_gated = false;            // The result is multiplied by a plain product with a second factor like the first.
  std::optional<double> epsilon{};  // If set, the rows first go through an RMS norm with a scale.

  const array& second_factor(const Arrays& inputs) const { return inputs[epilogue.has_bias ? 3 : 2]; }
  const array& scale(const Arrays& inputs) const { return inputs[inputs.size() - (epilogue.has_residual ? 2 : 1)]; }

  array define(const Arrays& inputs) const;
  bool operator==(const Projection&) const = default;
};

}  // namespace ortmlx::fused
