// Steps for the primitives that have no kernel of ours, as steps::Target::mlx_kernel describes them.
#pragma once

#include "backend/cuda/queue.h"
#include "core/mlx.h"

namespace ortmlx::cuda {

// Replays MLX's own kernels.
steps::Kernel device_step(const Gpu& gpu, const array& node);

// Goes through the host, for what MLX lacks on the GPU. It cannot be recorded.
steps::Kernel host_step(const array& node);

}  // namespace ortmlx::cuda
