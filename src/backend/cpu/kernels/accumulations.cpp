// Scatters and running totals. Their order matters, so they are plain loops.
#include <cstring>

#include "backend/cpu/kernels/dispatch.h"
#include "backend/cpu/kernels/kernels.h"

namespace ortmlx::cpu {
namespace {

using namespace steps;

template <class T, class Combine>
void scan(const ScanJob& job, const Operands& operands, const Frame& frame, Combine combine) {
  const int64_t width = job.width;
  const int64_t step = job.backwards ? -width : width;
  const int lag = job.inclusive ? 0 : 1;
  parallel_for(frame.threads, job.blocks, 2.0 * static_cast<double>(job.length * width),
               [&](int64_t first, int64_t last) {
                 for (int64_t block = first; block < last; ++block) {
                   const int64_t start = (block * job.length + (job.backwards ? job.length - 1 : 0)) * width;
                   T* to = operands.get<T>(0) + start;
                   const T* from = operands.get<T>(1) + start;
                   for (int64_t i = 0; i < width; ++i) to[i] = job.inclusive ? from[i] : job.identity<T>();
                   T running = to[0];
                   for (int64_t k = 1; width == 1 && k < job.length; ++k)
                     to[k * step] = running = combine(running, from[(k - lag) * step]);
                   for (int64_t k = 1; width > 1 && k < job.length; ++k) {
                     for (int64_t i = 0; i < width; ++i)
                       to[k * step + i] = combine(to[(k - 1) * step + i], from[(k - lag) * step + i]);
                   }
                 }
               });
}

// Calls use(where in the result, where in the updates, count) for each run that is contiguous in both.
template <class Use>
void for_each_run(const GatherJob& job, const Operands& operands, Use use) {
  const auto& loop = job.loop;
  bool is_one_run = loop.inner_stride(1) == 1;
  for (int k = 0; k < job.index_count; ++k) is_one_run &= loop.inner_stride(k + 2) == 0;
  const int64_t length = is_one_run ? loop.inner_size() : 1;
  for (int64_t row = 0; row < loop.count / loop.inner_size(); ++row) {
    auto at = loop.at(row, loop.rank - 1);
    for (int64_t i = 0; i < loop.inner_size(); i += length) {
      use(job.chosen(operands, at), at.of[0], length);
      for (int k = 0; k < kMaxLoopOperands; ++k) at.of[k] += loop.inner_stride(k);
    }
  }
}

void scatter(const ScatterJob& job, const Operands& operands, const Frame&) {
  if (job.combine == Opcode::load) {
    const int64_t size = job.places.element_size;
    return for_each_run(job.places, operands, [&](int64_t to, int64_t from, int64_t count) {
      std::memcpy(operands.get<std::byte>(1) + to * size, operands.get<std::byte>(0) + from * size, count * size);
    });
  }
  with_domain(job.type, [&]<class T>(T) {
    with_combiner<T>(job.combine, [&](auto combine) {
      for_each_run(job.places, operands, [&](int64_t to, int64_t from, int64_t count) {
        T* result = operands.get<T>(1) + to;
        std::transform(result, result + count, operands.get<T>(0) + from, result, combine);
      });
    });
  });
}

}  // namespace

Kernel make_kernel(const ScanJob& job) {
  return [job](const Operands& operands, const Frame& frame) {
    with_domain(job.type, [&]<class T>(T) {
      with_combiner<T>(job.combine, [&](auto combine) { scan<T>(job, operands, frame, combine); });
    });
  };
}

Kernel make_kernel(const ScatterJob& job) { return bind_job(scatter, job); }

}  // namespace ortmlx::cpu
