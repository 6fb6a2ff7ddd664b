// Conversions to and from every element type, the narrow ones included.
#pragma once

#include "graph/graph.h"

namespace ortmlx::ops {

constexpr bool is_narrow_float(Type type) {
  return is_narrow(type) && carrier_of(type) == Type::u8 && type != Type::u4 && type != Type::u2;
}

// The values of a tensor of `type`: float32 for a narrow float, and otherwise the tensor itself.
array decoded(const array& x, Type type);

// Converts values to the type of a node's first output, rounding and saturating as its attributes say.
std::function<array(const array&)> encoder(const Node& node);

}  // namespace ortmlx::ops
