// What the kernels for products of few rows share.
#pragma once

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {

// The scale and the zero point of a weight. `right` is the first operand of its factor.
template <class T>
ORTMLX_DEVICE void prefetch_block(const FewRowsJob& job, const Operands& operands, int right, int64_t column, int k) {
  prefetch(operands.get<T>(right + FewRowsJob::kScales) + job.block_at(column, k));
  if (const T* zeros = operands.get<T>(right + FewRowsJob::kZeros)) prefetch(zeros + job.block_at(column, k));
}

template <class T>
struct Addends {
  T bias, residual;

  static ORTMLX_DEVICE Addends read(const FewRowsJob& job, const Operands& operands, int row, int column) {
    const T* biases = operands.get<T>(FewRowsJob::kBias);
    const T* residuals = operands.get<T>(FewRowsJob::kResidual);
    return {biases == nullptr ? T{} : biases[column],
            residuals == nullptr ? T{} : residuals[int64_t{row} * job.columns + column]};
  }

  ORTMLX_DEVICE T finished(const FewRowsJob& job, float sum) const {
    Pack<float, 1> y{sum * job.alpha + static_cast<float>(bias) + static_cast<float>(residual)};
    activate(y, job.activation);
    return static_cast<T>(y.at[0]);
  }
};

}  // namespace ortmlx::cuda
