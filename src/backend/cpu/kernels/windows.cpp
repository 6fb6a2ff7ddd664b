// Pooling and depthwise convolution, vectorised along the channels.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/windows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Kind = WindowJob::Kind;

// Neighbouring windows that lie wholly inside the input are computed together, sharing each weight.
constexpr int kAbreast = 6;

// One row of results: all positions along the last axis.
template <Kind kKind>
class Row {
 public:
  Row(const WindowJob& job, const Operands& operands, int64_t row)
      : job_(job),
        shape_(job.shape),
        channels_(shape_.channels),
        deep_(shape_, 0, static_cast<int>(row / shape_.output[1] % shape_.output[0])),
        high_(shape_, 1, static_cast<int>(row % shape_.output[1])),
        image_(operands.get<float>(1) + row / shape_.output[1] / shape_.output[0] * shape_.input[0] * shape_.input[1] *
                                            shape_.input[2] * channels_),
        weights_(operands.get<float>(2)),
        bias_(operands.get<float>(3)),
        results_(operands.get<float>(0) + row * shape_.output[2] * channels_),
        residual_(operands.at[4] == nullptr ? nullptr : operands.get<float>(4) + row * shape_.output[2] * channels_) {}

  void run() const {
    const int width = shape_.output[2];
    for (int x = 0; x < width;) {
      const Taps wide(shape_, 2, x);
      const auto fit = [&](int count) {
        return wide.first == 0 && x + count <= width && Taps(shape_, 2, x + count - 1).last == shape_.kernel[2];
      };
      x += fit(kAbreast) ? windows<kAbreast>(x, wide)
                         : (fit(kAbreast / 2) ? windows<kAbreast / 2>(x, wide) : windows<1>(x, wide));
    }
    activate(results_, results_, width * channels_, job_.activation);
  }

 private:
  template <int kCount>
  int windows(int x, const Taps& wide) const {
    // Enough sums side by side to hide the latency of each.
    constexpr int kVectors = kCount == 1 ? 4 : 2;
    int64_t channel = 0;
    for (; channel + kVectors * kLanes <= channels_; channel += kVectors * kLanes)
      compute<kCount, kVectors>(x, wide, channel, kLanes);
    for_each_vector(channels_ - channel,
                    [&](int64_t i, int64_t n) ORTMLX_INLINED { compute<kCount, 1>(x, wide, channel + i, n); });
    return kCount;
  }

  // Each vector has `n` channels.
  template <int kCount, int kVectors>
  HWY_INLINE void compute(int x, const Taps& wide, int64_t channel, int64_t n) const {
    const auto for_each_total = [&](const auto& body) ORTMLX_INLINED {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        HWY_UNROLL(8)
        for (int i = 0; i < kCount; ++i) body(i, v);
      }
    };
    const int64_t next_window = shape_.strides[2] * channels_;
    const int64_t next_tap = shape_.dilations[2] * channels_;
    Floats totals[kCount][kVectors];
    for_each_total([&](int i, int v) ORTMLX_INLINED {
      totals[i][v] =
          bias_ != nullptr ? load(kFloats, bias_ + channel + v * kLanes, n) : splat(kKind == Kind::max ? -INFINITY : 0);
    });
    for (int d = deep_.first; d < deep_.last; ++d) {
      for (int h = high_.first; h < high_.last; ++h) {
        const int64_t line =
            int64_t{deep_.origin + d * shape_.dilations[0]} * shape_.input[1] + high_.origin + h * shape_.dilations[1];
        const float* from =
            image_ + (line * shape_.input[2] + wide.origin + wide.first * shape_.dilations[2]) * channels_ + channel;
        int64_t weight_at = ((int64_t{d} * shape_.kernel[1] + h) * shape_.kernel[2] + wide.first) * channels_ + channel;
        for (int w = wide.first; w < wide.last; ++w, from += next_tap, weight_at += channels_) {
          for_each_total([&](int i, int v) ORTMLX_INLINED {
            const Floats value = load(kFloats, from + i * next_window + v * kLanes, n);
            if constexpr (kKind == Kind::max) totals[i][v] = greater_or_nan(value, totals[i][v]);
            else if constexpr (kKind == Kind::mean) totals[i][v] += value;
            else totals[i][v] = hn::MulAdd(value, load(kFloats, weights_ + weight_at + v * kLanes, n), totals[i][v]);
          });
        }
      }
    }
    const int size = job_.kind == Kind::mean_with_padding
                         ? deep_.padded * high_.padded * wide.padded
                         : (deep_.last - deep_.first) * (high_.last - high_.first) * (wide.last - wide.first);
    for_each_total([&](int i, int v) ORTMLX_INLINED {
      const int64_t at = (x + i) * channels_ + channel + v * kLanes;
      Floats total = kKind == Kind::mean ? totals[i][v] / splat(static_cast<float>(size)) : totals[i][v];
      if (residual_ != nullptr) total += load(kFloats, residual_ + at, n);
      store(kFloats, total, results_ + at, n);
    });
  }

  const WindowJob& job_;
  const WindowShape shape_;
  int64_t channels_;
  Taps deep_, high_;
  const float *image_, *weights_, *bias_;
  float* results_;
  const float* residual_;
};

void slide(const WindowJob& job, const Operands& operands, const Frame& frame) {
  const WindowShape& shape = job.shape;
  const double cycles =
      0.1 * shape.output[2] * round_up(shape.channels, kLanes) * shape.kernel[0] * shape.kernel[1] * shape.kernel[2];
  parallel_for(frame.threads, int64_t{shape.batch} * shape.output[0] * shape.output[1], cycles,
               [&](int64_t first, int64_t last) {
                 for (int64_t row = first; row < last; ++row) {
                   if (job.kind == Kind::depthwise) Row<Kind::depthwise>(job, operands, row).run();
                   else if (job.kind == Kind::max) Row<Kind::max>(job, operands, row).run();
                   else Row<Kind::mean>(job, operands, row).run();
                 }
               });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::WindowJob& job) { return bind_job(ORTMLX_DISPATCH(slide), job); }

}  // namespace ortmlx::cpu
#endif
