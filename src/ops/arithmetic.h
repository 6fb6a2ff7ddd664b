// Arithmetic that MLX lacks or means otherwise, for every family to use.
#pragma once

#include "ops/value.h"

namespace ortmlx::ops {

// Integer division that rounds toward zero. The divisor must not be zero.
array truncating_divide(const array& a, const array& b);

// Does not overflow.
inline array softplus(const array& x) { return mx::maximum(x, scalar_like(0, x)) + mx::log1p(mx::exp(-mx::abs(x))); }

// For each of `points`, how many of `sorted` are not above it, along their last axes. NaN is the greatest.
array count_not_above(const array& sorted, const array& points);

}  // namespace ortmlx::ops
