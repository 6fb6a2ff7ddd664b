// Runs a tape with MLX's own evaluator: the path for Metal, and the reference for the tuned back ends.
#pragma once

#include "backend/backend.h"

namespace ortmlx::plain {

std::unique_ptr<Backend> make_backend(mx::Device device, const GpuSettings& settings);

}  // namespace ortmlx::plain
