// The epilogue of a product of few rows.
#pragma once

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {

template <class T>
ORTMLX_DEVICE float addend_of(const FewRowsJob& job, const Operands& operands, int row, int column) {
  const T* bias = operands.get<T>(FewRowsJob::kBias);
  const T* residual = operands.get<T>(FewRowsJob::kResidual);
  return (bias == nullptr ? 0 : static_cast<float>(bias[column])) +
         (residual == nullptr ? 0 : static_cast<float>(residual[int64_t{row} * job.columns + column]));
}

template <class T>
ORTMLX_DEVICE T finished(const FewRowsJob& job, float sum, float addend) {
  Pack<float, 1> y{sum * job.alpha + addend};
  activate(y, job.activation);
  return static_cast<T>(y.at[0]);
}

}  // namespace ortmlx::cuda
