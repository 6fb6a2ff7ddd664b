// Pooling and depthwise convolution of channels-first data, vectorised along the width.
#include <vector>

#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/planes.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Kind = WindowJob::Kind;

constexpr int kAbreast = 4;
constexpr int kBandElements = 2048;

// A unit of work is a band of rows of one plane. Its input is first copied with the padding written out, and
// each line dealt into one phase for each step of the stride, so that every tap reads whole vectors.
class Slider {
 public:
  explicit Slider(const WindowJob& job)
      : job_(job),
        width_(job.shape.output[2]),
        band_rows_(std::clamp(kBandElements / width_, 1, job.shape.output[1])),
        bands_(ceil_div(job.shape.output[1], band_rows_)) {
    const WindowShape& shape = job.shape;
    phases_ = static_cast<int>(std::min<int64_t>(shape.strides[2], reach(2) + 1));
    phase_length_ = round_up<int64_t>(width_ + reach(2) / shape.strides[2], kLanes);
    for (int64_t h = 0; h < shape.kernel[1]; ++h) {
      for (int64_t w = 0; w < shape.kernel[2]; ++w) {
        const int64_t x = w * shape.dilations[2];
        taps_.push_back((h * shape.dilations[1] * phases_ + x % shape.strides[2]) * phase_length_ +
                        x / shape.strides[2]);
      }
    }
    for (int x = 0; x < width_ && is_mean(); ++x) tap_counts_.push_back(tap_count(2, x));
  }

  void operator()(const Operands& operands, const Frame& frame) const {
    const double cycles = 0.1 * band_rows_ * round_up(width_, kLanes) * static_cast<double>(taps_.size() + 4);
    parallel_for(frame.threads, int64_t{job_.shape.batch} * job_.shape.channels * bands_, cycles,
                 [&](int64_t first, int64_t last) {
                   for (int64_t unit = first; unit < last; ++unit) {
                     if (job_.kind == Kind::depthwise) run<Kind::depthwise>(operands, unit);
                     else if (job_.kind == Kind::max) run<Kind::max>(operands, unit);
                     else run<Kind::mean>(operands, unit);
                   }
                 });
  }

 private:
  bool is_mean() const { return job_.kind == Kind::mean || job_.kind == Kind::mean_with_padding; }
  int64_t reach(int axis) const { return int64_t{job_.shape.kernel[axis] - 1} * job_.shape.dilations[axis]; }

  float tap_count(int axis, int position) const {
    const Taps taps(job_.shape, axis, position);
    return static_cast<float>(job_.kind == Kind::mean ? taps.last - taps.first : taps.padded);
  }

  const float* spread(const float* plane, int first_row, int rows) const {
    const WindowShape& shape = job_.shape;
    const int stride = shape.strides[2];
    const int64_t lines = int64_t{rows - 1} * shape.strides[1] + reach(1) + 1;
    const int64_t line_length = phases_ * phase_length_;
    const int64_t size = lines * line_length + int64_t{kAbreast + 1} * kLanes;
    float* band = thread_scratch(size);
    const Floats padding = splat(job_.kind == Kind::max ? -INFINITY : 0);
    for (int64_t i = 0; i < size; i += kLanes) hn::StoreU(padding, kFloats, band + i);
    const int64_t top = int64_t{first_row} * shape.strides[1] - shape.pads_before[1];
    for (int phase = 0; phase < phases_; ++phase) {
      const int64_t origin = phase - shape.pads_before[2];
      const int64_t begin = ceil_div<int64_t>(std::max<int64_t>(-origin, 0), stride);
      const int64_t count = std::min(ceil_div<int64_t>(shape.input[2] - origin, stride), phase_length_) - begin;
      for (int64_t y = std::max<int64_t>(top, 0); y < std::min<int64_t>(top + lines, shape.input[1]) && count > 0;
           ++y) {
        float* to = band + (y - top) * line_length + phase * phase_length_ + begin;
        const float* from = plane + y * shape.input[2] + origin + begin * stride;
        from = gather_block(to, from, 0, stride, 1, static_cast<int>(count));
        if (from != to) copy_row(to, from, count);
      }
    }
    return band;
  }

  template <Kind kKind>
  void run(const Operands& operands, int64_t unit) const {
    const WindowShape& shape = job_.shape;
    const int64_t plane = unit / bands_;
    const int64_t channel = plane % shape.channels;
    const int first_row = static_cast<int>(unit % bands_) * band_rows_;
    const int rows = std::min(band_rows_, shape.output[1] - first_row);
    const float* band = spread(operands.get<float>(1) + plane * shape.input[1] * shape.input[2], first_row, rows);
    const float* weights = kKind == Kind::depthwise ? operands.get<float>(2) + channel * taps_.size() : nullptr;
    const float* residual = operands.get<float>(4);
    const float start =
        operands.at[3] != nullptr ? operands.get<float>(3)[channel] : (kKind == Kind::max ? -INFINITY : 0);
    const int64_t corner = (plane * shape.output[1] + first_row) * width_;
    float* results = operands.get<float>(0);

    for (int row = 0; row < rows; ++row, band += shape.strides[1] * (phases_ * phase_length_)) {
      const Floats high = splat(kKind == Kind::mean ? tap_count(1, first_row + row) : 1);
      for (int x = 0; x < width_; x += kAbreast * kLanes) {
        Floats totals[kAbreast];
        for (Floats& total : totals) total = splat(start);
        for (size_t tap = 0; tap < taps_.size(); ++tap) {
          const float* from = band + taps_[tap] + x;
          const Floats weight = splat(kKind == Kind::depthwise ? weights[tap] : 1);
          HWY_UNROLL(4)
          for (int i = 0; i < kAbreast; ++i) {
            const Floats value = hn::LoadU(kFloats, from + int64_t{i} * kLanes);
            totals[i] = kKind == Kind::max ? greater_or_nan(value, totals[i]) : hn::MulAdd(value, weight, totals[i]);
          }
        }
        HWY_UNROLL(4)
        for (int i = 0; i < kAbreast; ++i) {
          const int column = x + i * kLanes;
          if (column >= width_) break;
          const int64_t at = corner + int64_t{row} * width_ + column;
          if (kKind == Kind::mean) totals[i] /= high * load(kFloats, &tap_counts_[column], width_ - column);
          if (residual != nullptr) totals[i] += load(kFloats, residual + at, width_ - column);
          store(kFloats, totals[i], results + at, width_ - column);
        }
      }
    }
    activate(results + corner, results + corner, int64_t{rows} * width_, job_.activation);
  }

  WindowJob job_;
  int width_, band_rows_, bands_, phases_;
  int64_t phase_length_;
  std::vector<int64_t> taps_;      // Offsets into a band.
  std::vector<float> tap_counts_;  // Along the width, for a mean.
};

Kernel make_slider(const WindowJob& job) { return Slider(job); }

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_planar_kernel(const steps::WindowJob& job) { return ORTMLX_DISPATCH(make_slider)(job); }

}  // namespace ortmlx::cpu
#endif
