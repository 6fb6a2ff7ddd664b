// Cutting and padding along one axis, for every family to use.
#pragma once

#include "core/mlx.h"

namespace ortmlx::ops {

// The elements [start, stop) of one axis.
array slice_axis(const array& x, int axis, int start, int stop);

// One position of an axis, without that axis.
inline array pick(const array& x, int axis, int at) { return mx::squeeze(slice_axis(x, axis, at, at + 1), axis); }

// Adds `fill` at both ends of an axis. A negative amount removes elements instead.
array pad_axis(const array& x, int axis, int64_t before, int64_t after, const array& fill);

}  // namespace ortmlx::ops
