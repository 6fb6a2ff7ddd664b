// Checks on values known only at run time.
#pragma once

#include "fused/fused.h"

namespace ortmlx::fused {

// Passes valid integers through. An invalid one fails the run with a message that holds it, and is
// replaced by a harmless value meanwhile.
struct Check {
  static constexpr auto kName = "Check";
  enum class Kind : uint8_t { index, position, nonzero };
  Kind kind;
  int size;             // Of the indexed axis.
  std::string subject;  // The label of the node, or for `nonzero` the whole message.

  array valid(const array& x) const;
  std::string message(int64_t value) const;
  array define(const Arrays& inputs) const;
  bool operator==(const Check&) const = default;
};

// int64 indices in [-size, size), and positions in [0, size).
array checked_indices(const array& indices, int size, const std::string& node, Check::Kind kind = Check::Kind::index);
inline array checked_positions(const array& positions, int size, const std::string& node) {
  return checked_indices(positions, size, node, Check::Kind::position);
}

array checked_nonzero(const array& x, const std::string& message);
array checked_divisor(const array& divisor, const std::string& node);

}  // namespace ortmlx::fused
