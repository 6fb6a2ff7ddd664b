// Padding and repeating along one axis, for every family to use.
#pragma once

#include "core/mlx.h"

namespace ortmlx::ops {

// Adds `fill` at both ends of an axis. A negative amount removes elements instead.
array pad_axis(const array& x, int axis, int64_t before, int64_t after, const array& fill);

// One entry for each block of an axis, as one for each of its `size` positions.
array for_each_position(const array& x, int axis, int64_t block, int size);

}  // namespace ortmlx::ops
