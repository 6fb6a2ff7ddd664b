// Arithmetic whose ONNX meaning differs from MLX's, for every family to use.
#pragma once

#include "core/mlx.h"

namespace ortmlx::ops {

// Integer division that rounds toward zero. The divisor must not be zero.
array truncating_divide(const array& a, const array& b);

}  // namespace ortmlx::ops
