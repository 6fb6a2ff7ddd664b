// Records the kernels of an MLX primitive as a CUDA graph. The only code that knows MLX's internals.
#pragma once

#include "backend/cuda/gpu.h"
#include "core/mlx.h"

namespace ortmlx::cuda {

// The graph reads and writes buffers of its own, which are dense and live as long as it does.
struct MlxGraph {
  Graph graph;
  GraphInstance instance;
  std::vector<void*> operands;  // The outputs, then the inputs. Null for an empty one.
  std::vector<std::shared_ptr<void>> buffers;
};

// Called on the MLX thread.
MlxGraph record_primitive(const Gpu& gpu, const array& node);

}  // namespace ortmlx::cuda
