// The tuned CPU back end, which also evaluates constants for every other one.
#pragma once

#include "backend/backend.h"
#include "backend/steps/target.h"

namespace ortmlx::cpu {

std::unique_ptr<Backend> make_backend();

// The value of a node that depends on no placeholder. Called on the MLX thread.
WeightPtr evaluate(const array& node);

// A steps::HostCopy.
void copy(const steps::View& to, std::byte* to_buffer, const steps::View& from, const std::byte* from_buffer);

// Runs the node's primitive on MLX's CPU stream, as steps::Target::mlx_kernel describes.
steps::Kernel mlx_kernel(const array& node);

}  // namespace ortmlx::cpu
