// Reductions, vectorised along whichever of the terms and the results lie closer in memory.
#include <limits>

#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/reduce.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Kind = ReduceJob::Kind;

template <class T, Kind kKind>
class Reduction {
 public:
  Reduction(const ReduceJob& job, const Operands& operands)
      : job_(job),
        results_(operands.get<T>(0)),
        data_(operands.get<T>(1)),
        terms_per_part_(ceil_div<int64_t>(job.reduced.count, job.parts)) {}

  void run(const Threads& threads) const {
    const int64_t width = job_.along_kept ? job_.kept.inner_size() : 1;
    const int64_t blocks = ceil_div<int64_t>(width, kReducedColumns);
    const int64_t per_part = job_.kept.count / width * blocks;
    const double cycles = 20 + 0.2 * static_cast<double>(terms_per_part_ * std::min<int64_t>(width, kReducedColumns));
    parallel_for(threads, per_part * job_.parts, cycles, [&](int64_t first, int64_t last) {
      for (int64_t part = first / per_part; part * per_part < last; ++part) {
        const int64_t begin = part * terms_per_part_;
        const int64_t end = std::min(begin + terms_per_part_, job_.reduced.count);
        T* results = results_ + part * job_.kept.count;
        for (int64_t unit = std::max<int64_t>(first - part * per_part, 0);
             unit < std::min(last - part * per_part, per_part); ++unit) {
          if (job_.along_kept) {
            const int64_t column = unit % blocks * kReducedColumns;
            const auto count = static_cast<int>(std::min<int64_t>(kReducedColumns, width - column));
            reduce_columns(results, job_.kept.at(unit / blocks * width + column), count, begin, end);
          } else {
            const auto at = job_.kept.at(unit);
            results[at.of[0]] = scaled(reduce_row(data_ + at.of[1], begin, end));
          }
        }
      }
    });
  }

 private:
  using Tag = hn::ScalableTag<T>;
  using Vector = hn::Vec<Tag>;
  using Limits = std::numeric_limits<T>;
  static constexpr int kStep = hn::MaxLanes(Tag());
  static constexpr T kIdentity = kKind == Kind::sum       ? 0
                                 : kKind == Kind::product ? 1
                                 : kKind == Kind::min ? (Limits::has_infinity ? Limits::infinity() : Limits::max())
                                                      : (Limits::has_infinity ? -Limits::infinity() : Limits::min());

  static HWY_INLINE Vector combine(Vector a, Vector b) {
    if constexpr (kKind == Kind::sum) {
      return a + b;
    } else if constexpr (kKind == Kind::product) {
      return a * b;
    } else {
      const Vector extreme = kKind == Kind::min ? hn::Min(a, b) : hn::Max(a, b);
      if constexpr (std::is_integral_v<T>) return extreme;
      else return hn::IfThenElse(hn::IsEitherNaN(a, b), a + b, extreme);
    }
  }

  static HWY_INLINE T across_lanes(Vector value) {
    if constexpr (kKind == Kind::sum) {
      return hn::ReduceSum(Tag(), value);
    } else if constexpr (kKind == Kind::product) {
      for (int shift = kStep / 2; shift > 0; shift /= 2) value = value * hn::SlideDownLanes(Tag(), value, shift);
      return hn::GetLane(value);
    } else {
      if constexpr (std::is_floating_point_v<T>) {
        if (!hn::AllFalse(Tag(), hn::IsNaN(value))) return Limits::quiet_NaN();
      }
      return kKind == Kind::min ? hn::ReduceMin(Tag(), value) : hn::ReduceMax(Tag(), value);
    }
  }

  T scaled(T value) const { return job_.scale == 1 ? value : static_cast<T>(value * job_.scale); }

  HWY_INLINE T reduce_row(const T* data, int64_t begin, int64_t end) const {
    const Loop<1>& terms = job_.reduced;
    const Vector identity = hn::Set(Tag(), kIdentity);
    HWY_ALIGN T block[kReducedColumns];
    Vector total = identity;
    // Summing blocks apart keeps the rounding error of long rows low.
    for (int64_t term = begin; term < end;) {
      const int64_t rest_of_run = terms.inner_size() - (terms.rank == 1 ? term : term % terms.inner_size());
      const auto count = static_cast<int>(std::min<int64_t>({end - term, rest_of_run, kReducedColumns}));
      const T* from = data + terms.at(term).of[0];
      if (terms.inner_stride(0) != 1) from = gather_block(block, from, 0, terms.inner_stride(0), 1, count);
      const auto vector = [&](int i) ORTMLX_INLINED { return hn::LoadU(Tag(), from + i); };
      Vector partial = identity;
      int i = 0;
      for (; i + 4 * kStep <= count; i += 4 * kStep) {
        partial = combine(partial, combine(combine(vector(i), vector(i + kStep)),
                                           combine(vector(i + 2 * kStep), vector(i + 3 * kStep))));
      }
      for (; i < count; i += kStep) partial = combine(partial, hn::LoadNOr(identity, Tag(), from + i, count - i));
      total = combine(total, partial);
      term += count;
    }
    return across_lanes(total);
  }

  void reduce_columns(T* results, Offsets<2> at, int count, int64_t begin, int64_t end) const {
    HWY_ALIGN T totals[kReducedColumns];
    HWY_ALIGN T block[kReducedColumns];
    HWY_ALIGN T partials[kReducedColumns];
    const int64_t stride = job_.kept.inner_stride(1);
    const auto add = [&](T* to, const T* from) ORTMLX_INLINED {
      for_each_vector<kStep>(count, [&](int64_t i, int64_t n) ORTMLX_INLINED {
        hn::Store(combine(hn::Load(Tag(), to + i), load(Tag(), from + i, n)), Tag(), to + i);
      });
    };
    // In blocks, as for a row.
    for (int64_t first = begin; first < end || first == begin; first += kReducedColumns) {
      T* sums = first == begin ? totals : partials;
      std::fill_n(sums, round_up(count, kStep), kIdentity);
      for (int64_t term = first; term < std::min(first + kReducedColumns, end); ++term) {
        const T* from = data_ + at.of[1] + job_.reduced.at(term).of[0];
        add(sums, stride == 1 ? from : gather_block(block, from, 0, stride, 1, count));
      }
      if (first > begin) add(totals, partials);
    }
    const int64_t step = job_.kept.inner_stride(0);
    for (int i = 0; i < count; ++i) results[at.of[0] + i * step] = scaled(totals[i]);
  }

  const ReduceJob& job_;
  T* results_;
  const T* data_;
  int64_t terms_per_part_;
};

void reduce(const ReduceJob& job, const Operands& operands, const Frame& frame) {
  with_domain(job.data_type, [&]<class T>(T) {
    switch (job.kind) {
      case Kind::sum: return Reduction<T, Kind::sum>(job, operands).run(frame.threads);
      case Kind::product: return Reduction<T, Kind::product>(job, operands).run(frame.threads);
      case Kind::min: return Reduction<T, Kind::min>(job, operands).run(frame.threads);
      case Kind::max: return Reduction<T, Kind::max>(job, operands).run(frame.threads);
    }
  });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::ReduceJob& job) { return bind_job(ORTMLX_DISPATCH(reduce), job); }

}  // namespace ortmlx::cpu
#endif
