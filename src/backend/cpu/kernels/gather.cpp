// Gathers, plain and weighted. They take whole rows where an index stays the same along the innermost axis.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/gather.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunk = 4096;

// `count` results from one step of the loop on.
template <class T>
HWY_INLINE void gather_run(const GatherJob& job, const Operands& operands, Offsets<kMaxLoopOperands> at, int count,
                           bool index_varies) {
  const auto& loop = job.loop;
  T* to = operands.get<T>(0) + at.of[0];
  const int64_t stride = loop.inner_stride(1);
  if (!index_varies) {
    const T* from = operands.get<T>(1) + job.chosen(operands, at);
    if (stride == 1 || gather_block(to, from, 0, stride, 1, count) != to) copy_row(to, from, count);
  } else if (job.index_count == 1) {
    const T* from = operands.get<T>(1) + at.of[1];
    const int64_t* index = operands.get<int64_t>(2) + at.of[2];
    const int64_t next_index = loop.inner_stride(2);
    const int64_t size = job.axis_sizes[0];
    const int64_t step = job.axis_strides[0];
    for (int i = 0; i < count; ++i, index += next_index, from += stride)
      to[i] = from[(*index < 0 ? *index + size : *index) * step];
  } else {
    for (int i = 0; i < count; ++i) {
      to[i] = operands.get<T>(1)[job.chosen(operands, at)];
      for (int k = 0; k < kMaxLoopOperands; ++k) at.of[k] += loop.inner_stride(k);
    }
  }
}

template <class T>
void gather_chunks(const GatherJob& job, const Operands& operands, int64_t first, int64_t last) {
  const auto& loop = job.loop;
  const int64_t chunks_per_row = ceil_div(loop.inner_size(), kChunk);
  bool index_varies = false;
  for (int k = 0; k < job.index_count; ++k) index_varies |= loop.inner_stride(k + 2) != 0;

  // Finding each short row anew would cost more than copying it, so they are stepped through.
  const int axis = std::max(loop.rank - 2, 0);
  const int64_t neighbours = chunks_per_row == 1 && loop.rank > 1 ? loop.shape[axis] : 1;
  for (int64_t chunk = first; chunk < last;) {
    const int64_t start = chunk % chunks_per_row * kChunk;
    const auto count = static_cast<int>(std::min(kChunk, loop.inner_size() - start));
    auto at = loop.at(chunk / chunks_per_row * loop.inner_size() + start);
    for (const int64_t end = std::min(last, round_up(chunk + 1, neighbours)); chunk < end; ++chunk) {
      gather_run<T>(job, operands, at, count, index_varies);
      for (int k = 0; k < kMaxLoopOperands; ++k) at.of[k] += loop.strides[k][axis];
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

void blend(const BlendJob& job, const Operands& operands, const Frame& frame) {
  const float* rows = operands.get<float>(1);
  const int* indices = operands.get<int>(2);
  const float* weights = operands.get<float>(3);
  parallel_for(frame.threads, job.results, job.taps * (4 + job.width / 4.0), [&](int64_t first, int64_t last) HWY_ATTR {
    for (int64_t result = first; result < last; ++result) {
      for_each_vector<2 * kLanes>(job.width, [&](int64_t i, int64_t count) ORTMLX_INLINED {
        Floats low = splat(0);
        Floats high = low;
        for (int64_t tap = result; tap < job.taps * job.results; tap += job.results) {
          if (indices[tap] < 0) continue;
          const float* row = rows + int64_t{indices[tap]} * job.width + i;
          low = hn::MulAdd(load(kFloats, row, count), splat(weights[tap]), low);
          if (count > kLanes) high = hn::MulAdd(load(kFloats, row + kLanes, count - kLanes), splat(weights[tap]), high);
        }
        float* to = operands.get<float>(0) + result * job.width + i;
        store(kFloats, low, to, count);
        if (count > kLanes) store(kFloats, high, to + kLanes, count - kLanes);
      });
    }
  });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::GatherJob& job) { return bind_job(ORTMLX_DISPATCH(gather), job); }
steps::Kernel make_kernel(const steps::BlendJob& job) { return bind_job(ORTMLX_DISPATCH(blend), job); }

}  // namespace ortmlx::cpu
#endif
