// Plain loops over dense operands, for primitives that MLX would run on its one thread at the cost of copies.
#pragma once

#include "backend/steps/kernel.h"
#include "core/mlx.h"

namespace ortmlx::cpu {

// With operands as steps::Target::mlx_kernel describes them. Empty if there is none for the node.
steps::Kernel dense_kernel(const array& node);

}  // namespace ortmlx::cpu
