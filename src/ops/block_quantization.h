// Products with weights that are quantised in blocks along their depth.
#pragma once

#include "fused/quantized.h"
#include "ops/value.h"

namespace ortmlx::ops {

// The right factor of a product, from `columns` rows of packed codes. The scales and the zero points have an entry
// for each block, in any shape; zero points of uint8 are packed like the codes.
array quantized_factor(const fused::Dequantize& format, int columns, const array& codes, const array& scales,
                       const Value& zero_points);

}  // namespace ortmlx::ops
