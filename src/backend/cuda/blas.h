// Matrix products by cuBLASLt.
#pragma once

#include "backend/cuda/kernels/kernels.h"

namespace ortmlx::cuda {

using Launcher = std::function<void(const steps::Operands&, Queue&)>;

size_t blas_version();

// Up to `most` ways to compute a job without its activation, best guess first; none for a job that cuBLASLt
// cannot express. They serve any operands that are aligned like these.
std::vector<Launcher> blas_launchers(const Gpu& gpu, const MatrixJob& job, const steps::Operands& operands, int most);

}  // namespace ortmlx::cuda
