// Cutting and padding along one axis, for every family to use.
#pragma once

#include "core/mlx.h"

namespace ortmlx::ops {

// The elements [start, stop) of one axis.
array slice_axis(const array& x, int axis, int start, int stop);

// Adds `fill` at both ends of an axis. A negative amount removes elements instead.
array pad_axis(const array& x, int axis, int64_t before, int64_t after, const array& fill);

}  // namespace ortmlx::ops
