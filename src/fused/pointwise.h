// Fused operations on single elements: activations, and checks on values known only at run time.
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

// Passes valid integers through. An invalid one fails the run with a message that holds it, and is
// replaced by a harmless value meanwhile.
struct Check {
  static constexpr auto kName = "Check";
  enum class Kind : uint8_t { index, nonzero };
  Kind kind;
  int size;             // Of the indexed axis.
  std::string subject;  // The label of the node, or for `nonzero` the whole message.

  array valid(const array& x) const;
  std::string message(int64_t value) const;
  array define(const Arrays& inputs) const;
  bool operator==(const Check&) const = default;
};

// int64 indices in [-size, size).
array checked_indices(const array& indices, int size, const std::string& node);
array checked_nonzero(const array& x, const std::string& message);
array checked_divisor(const array& divisor, const std::string& node);

}  // namespace ortmlx::fused
