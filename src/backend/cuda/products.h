// Lays out the factors of products and convolutions for the GPU's matrix kernels.
#pragma once

#include "backend/cuda/gpu.h"
#include "backend/steps/builder.h"

namespace ortmlx::cuda {

bool has_projection(const array& node);
steps::View schedule_product(const Gpu& gpu, steps::Builder& builder, const array& node);
steps::View schedule_conv(const Gpu& gpu, steps::Builder& builder, const array& node);

}  // namespace ortmlx::cuda
