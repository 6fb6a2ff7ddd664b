// Gathers: whole rows where an index stays the same along the innermost axis, else single elements.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/gather.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunk = 4096;

// Short contiguous rows, for which finding each one anew would cost more than copying it.
template <class T>
void gather_rows(const GatherJob& job, const Operands& operands, int64_t first, int64_t last) {
  const auto& loop = job.loop;
  const int axis = loop.rank - 2;
  const int64_t length = loop.inner_size();
  const hn::ScalableTag<T> tag;
  for (int64_t row = first; row < last;) {
    auto at = loop.at(row, loop.rank - 1);
    for (const int64_t end = std::min(last, round_up(row + 1, loop.shape[axis])); row < end; ++row) {
      T* to = operands.get<T>(0) + at.of[0];
      const T* from = operands.get<T>(1) + job.chosen(operands, at);
      for_each_vector<hn::MaxLanes(tag)>(
          length, [&](int64_t i, int64_t n) ORTMLX_INLINED { store(tag, load(tag, from + i, n), to + i, n); });
      for (int k = 0; k < kMaxLoopOperands; ++k) at.of[k] += loop.strides[k][axis];
    }
  }
}

template <class T>
void gather_chunks(const GatherJob& job, const Operands& operands, int64_t first, int64_t last) {
  const auto& loop = job.loop;
  const int64_t chunks_per_row = ceil_div(loop.inner_size(), kChunk);
  bool index_varies = false;
  for (int k = 0; k < job.index_count; ++k) index_varies |= loop.inner_stride(k + 2) != 0;

  if (!index_varies && loop.rank > 1 && loop.inner_stride(1) == 1 && chunks_per_row == 1)
    return gather_rows<T>(job, operands, first, last);
  for (int64_t chunk = first; chunk < last; ++chunk) {
    const int64_t row = chunks_per_row == 1 ? chunk : chunk / chunks_per_row;
    const int64_t start = (chunk - row * chunks_per_row) * kChunk;
    const auto count = static_cast<int>(std::min(kChunk, loop.inner_size() - start));
    auto at = loop.at(row, loop.rank - 1);
    for (int k = 0; k < job.index_count + 2; ++k) at.of[k] += start * loop.inner_stride(k);
    T* HWY_RESTRICT to = operands.get<T>(0) + at.of[0];
    const T* from = operands.get<T>(1) + at.of[1];
    const int64_t stride = loop.inner_stride(1);
    const auto chosen = [&](int k, int i) {
      const int64_t index = operands.get<int64_t>(k + 2)[at.of[k + 2] + i * loop.inner_stride(k + 2)];
      return (index < 0 ? index + job.axis_sizes[k] : index) * job.axis_strides[k];
    };
    const auto offset = [&](int i) {
      int64_t sum = 0;
      for (int k = 0; k < job.index_count; ++k) sum += chosen(k, i);
      return sum;
    };
    if (!index_varies) {
      const T* source = gather_block(to, from + offset(0), 0, stride, 1, count);
      const hn::ScalableTag<T> tag;
      for_each_vector<hn::MaxLanes(tag)>(source == to ? 0 : count, [&](int64_t i, int64_t n) ORTMLX_INLINED {
        store(tag, load(tag, source + i, n), to + i, n);
      });
    } else if (job.index_count == 1) {
      for (int i = 0; i < count; ++i) to[i] = from[i * stride + chosen(0, i)];
    } else {
      for (int i = 0; i < count; ++i) to[i] = from[i * stride + offset(i)];
    }
  }
}

void gather(const GatherJob& job, const Operands& operands, const Frame& frame) {
  const int64_t length = job.loop.inner_size();
  const int64_t chunks = job.loop.count / length * ceil_div(length, kChunk);
  parallel_for(frame.threads, chunks, 50 + static_cast<double>(std::min(length, kChunk)),
               [&](int64_t first, int64_t last) {
                 with_size(job.element_size, [&]<class T>(T) { gather_chunks<T>(job, operands, first, last); });
               });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::GatherJob& job) { return bind_job(ORTMLX_DISPATCH(gather), job); }

}  // namespace ortmlx::cpu
#endif
