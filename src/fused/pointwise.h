// Activations, as one operation each.
#pragma once

#include "core/activation.h"
#include "fused/fused.h"

namespace ortmlx::fused {

// Half precision is computed in float32 and rounded once.
struct Activate {
  static constexpr auto kName = "Activate";
  Activation kind;

  array define(const Arrays& inputs) const;
  bool operator==(const Activate&) const = default;
};

array activate(const array& x, Activation kind);

}  // namespace ortmlx::fused
