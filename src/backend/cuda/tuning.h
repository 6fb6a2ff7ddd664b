// Chooses how to compute each matrix product: by estimate at first, and by timing once its plan is hot.
#pragma once

#include "backend/cuda/kernels/kernels.h"

namespace ortmlx::cuda {

steps::Kernel make_kernel(const Gpu& gpu, const MatrixJob& job);

}  // namespace ortmlx::cuda
