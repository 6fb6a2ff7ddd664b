// Softmax and the norms, one contiguous row at a time.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

// The mean of term(x) over a row, for a term that is zero at `neutral`.
template <class Term>
HWY_INLINE float row_mean(const float* row, int length, Floats neutral, const Term& term) {
  const auto at = [&](int i) ORTMLX_INLINED { return term(hn::LoadU(kFloats, row + i)); };
  Floats sum = splat(0);
  int i = 0;
  for (; i + 4 * kLanes <= length; i += 4 * kLanes)
    sum += (at(i) + at(i + kLanes)) + (at(i + 2 * kLanes) + at(i + 3 * kLanes));
  for (; i < length; i += kLanes) sum += term(hn::LoadNOr(neutral, kFloats, row + i, length - i));
  return hn::ReduceSum(kFloats, sum) / static_cast<float>(length);
}

HWY_INLINE void norm(const RowJob& job, float* to, const float* from, const float* scale, const float* bias) {
  const bool centered = job.kind == RowJob::Kind::layer_norm;
  const Floats mean =
      splat(centered ? row_mean(from, job.length, splat(0), [](Floats x) ORTMLX_INLINED { return x; }) : 0);
  const float variance =
      row_mean(from, job.length, mean, [&](Floats x) ORTMLX_INLINED { return (x - mean) * (x - mean); });
  const Floats gain = splat(1 / std::sqrt(variance + job.epsilon));
  for_each_vector(job.length, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    Floats y = (load(kFloats, from + i, n) - mean) * gain;
    if (scale != nullptr) y *= load(kFloats, scale + i, n);
    if (bias != nullptr) y += load(kFloats, bias + i, n);
    store(kFloats, y, to + i, n);
  });
}

HWY_INLINE void softmax(float* to, const float* from, int length) {
  const Floats gain = splat(1 / exponentiate_row(to, from, length));
  map(to, to, length, [&](Floats x) ORTMLX_INLINED { return x * gain; });
}

// As fused::LogSoftmax defines it, the greatest terms are summed apart from the others.
HWY_INLINE void log_softmax(float* to, const float* from, int length) {
  const Floats top = splat(row_max(from, length));
  Floats others = splat(0);
  Floats ties = splat(0);
  for_each_vector(length, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    const Floats shifted = hn::LoadNOr(splat(-INFINITY), kFloats, from + i, n) - top;
    others += hn::IfThenZeroElse(shifted == splat(0), exp_of_bounded(shifted));
    ties += hn::IfThenElseZero(shifted == splat(0), splat(1));
  });
  const Floats logarithm = splat(std::log1p(hn::ReduceSum(kFloats, others) + (hn::ReduceSum(kFloats, ties) - 1)));
  map(to, from, length, [&](Floats x) ORTMLX_INLINED { return x - top - logarithm; });
}

void normalise_rows(const RowJob& job, const Operands& operands, const Frame& frame) {
  parallel_for(frame.threads, job.rows.count, 60 + 0.5 * job.length, [&](int64_t first, int64_t last) HWY_ATTR {
    for (int64_t row = first; row < last; ++row) {
      const auto at = job.rows.at(row);
      float* to = operands.get<float>(0) + at.of[0];
      const float* from = operands.get<float>(1) + at.of[1];
      if (job.kind == RowJob::Kind::softmax) softmax(to, from, job.length);
      else if (job.kind == RowJob::Kind::log_softmax) log_softmax(to, from, job.length);
      else norm(job, to, from, operands.get<float>(2), operands.get<float>(3));
    }
  });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::RowJob& job) { return bind_job(ORTMLX_DISPATCH(normalise_rows), job); }

}  // namespace ortmlx::cpu
#endif
