// Matrix products of integers and float64.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/exact_product.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

// Four rows of results at a time, so that each vector of the right factor is loaded once for all four.
template <class T>
void exact_rows(const ExactProductJob& job, const Operands& operands, int64_t matrix, int first_row) {
  using Tag = hn::ScalableTag<T>;
  constexpr int kRows = 4;
  constexpr int kStep = hn::MaxLanes(Tag());
  const auto at = job.batch.at(matrix);
  const int rows = std::min(kRows, job.rows - first_row);
  const T* left[kRows];
  for (int i = 0; i < kRows; ++i)
    left[i] = operands.get<T>(1) + at.of[1] + (first_row + std::min(i, rows - 1)) * job.left_stride;
  for_each_vector<2 * kStep>(job.columns, [&](int64_t column, int64_t n) ORTMLX_INLINED {
    const int64_t counts[2] = {n, std::max<int64_t>(n - kStep, 0)};
    hn::Vec<Tag> sums[2 * kRows];
    for (auto& sum : sums) sum = hn::Zero(Tag());
    const T* right = operands.get<T>(2) + at.of[2] + column;
    for (int k = 0; k < job.depth; ++k, right += job.right_stride) {
      HWY_UNROLL(8)
      for (int i = 0; i < 2 * kRows; ++i) {
        sums[i] =
            hn::MulAdd(hn::Set(Tag(), left[i / 2][k]), load(Tag(), right + i % 2 * kStep, counts[i % 2]), sums[i]);
      }
    }
    T* result = operands.get<T>(0) + at.of[0] + int64_t{first_row} * job.columns + column;
    HWY_UNROLL(8)
    for (int i = 0; i < 2 * kRows; ++i) {
      if (i / 2 >= rows) break;
      store(Tag(), sums[i] * hn::Set(Tag(), static_cast<T>(job.alpha)),
            result + int64_t{i / 2} * job.columns + i % 2 * kStep, counts[i % 2]);
    }
  });
}

void exact_product(const ExactProductJob& job, const Operands& operands, const Frame& frame) {
  const int blocks = ceil_div(job.rows, 4);
  parallel_for(frame.threads, job.batch.count * blocks, 0.5 * job.depth * job.columns,
               [&](int64_t first, int64_t last) {
                 with_domain(job.type, [&]<class T>(T) {
                   for (int64_t unit = first; unit < last; ++unit)
                     exact_rows<T>(job, operands, unit / blocks, static_cast<int>(unit % blocks) * 4);
                 });
               });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const ExactProductJob& job) { return bind_job(ORTMLX_DISPATCH(exact_product), job); }

}  // namespace ortmlx::cpu
#endif
