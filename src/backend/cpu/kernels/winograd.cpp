// 3x3 convolutions by Winograd's F(2x2, 3x3): 16 multiplications for each square of four results, in place of 36.
// Larger squares would save more, but cost accuracy. The weights are transformed as they are read, so they take no
// more memory than usual.
#include "backend/cpu/kernels/winograd.h"

#include <atomic>

#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Job = WinogradJob;

constexpr int kPoints = Job::kPoints;
constexpr int kMostDepth = std::max(2048 / kPanel, 64);
constexpr int64_t kOneRun = 0;

// One point's part of a panel's weights, and of its sums. The extra vector spreads the points over the cache's sets.
constexpr int kWeightPlane = kMostDepth * kPanel + 16;
constexpr int kSumPlane = Job::kMostSquares * kPanel + 16;

// Applies `line` to the columns of a kIn x kIn square, and then to the rows.
template <int kIn, int kOut, class Read, class Line, class Write>
HWY_INLINE void transform(const Read& read, const Line& line, const Write& write) {
  Floats middle[kOut][kIn];
  HWY_UNROLL(4)
  for (int column = 0; column < kIn; ++column) {
    line([&](int row) ORTMLX_INLINED { return read(row, column); },
         [&](int row, Floats value) ORTMLX_INLINED { middle[row][column] = value; });
  }
  HWY_UNROLL(4)
  for (int row = 0; row < kOut; ++row) {
    line([&](int column) ORTMLX_INLINED { return middle[row][column]; },
         [&](int column, Floats value) ORTMLX_INLINED { write(row, column, value); });
  }
}

// T is the type of the weights.
template <class T>
class Convolver {
 public:
  Convolver(const Job& job, const Operands& operands) : job_(job), operands_(operands) {}

  // Returns whether all sums were finite.
  bool run(const Threads& threads) {
    const int panels = ceil_div(job_.columns, kPanel);
    const double spreading = 2.0 * kPoints * job_.channels / kLanes;
    const double multiplying = 0.5 * kPoints * block_squares_ * job_.channels * kTileVectors;
    if (float* shared = operands_.get<float>(Job::kWorkspace)) {
      const auto points = [&](int64_t block) { return shared + block * kPoints * plane_; };
      parallel_for(threads, job_.squares(), spreading, [&](int64_t first, int64_t last) {
        for (int64_t square = first; square < last; ++square) spread(square, points(square / block_squares_));
      });
      parallel_for(threads, job_.blocks() * panels, multiplying, [&](int64_t first, int64_t last) {
        float* scratch = thread_scratch(kScratch);
        for (int64_t unit = first; unit < last; ++unit) {
          convolve(unit / panels, static_cast<int>(unit % panels) * kPanel, points(unit / panels), scratch);
        }
      });
    } else {
      parallel_for(threads, job_.blocks(), panels * multiplying, [&](int64_t first, int64_t last) {
        float* scratch = thread_scratch(kScratch + kPoints * plane_);
        for (int64_t block = first; block < last; ++block) {
          for (int i = 0; i < squares_in(block); ++i) spread(block * block_squares_ + i, scratch + kScratch);
          for (int column = 0; column < job_.columns; column += kPanel) {
            convolve(block, column, scratch + kScratch, scratch);
          }
        }
      });
    }
    return is_finite_;
  }

 private:
  static constexpr int kScratch = kPoints * (kWeightPlane + kSumPlane);

  struct Corner {
    int64_t image, row, column;
  };

  Corner corner_of(int64_t square) const {
    const int across = ceil_div(job_.width, 2);
    const int down = ceil_div(job_.height, 2);
    const int64_t line = quotient(square, across);
    const int64_t image = quotient(line, down);
    return {image, 2 * (line - image * down), 2 * (square - line * across)};
  }

  int squares_in(int64_t block) const {
    return static_cast<int>(std::min<int64_t>(block_squares_, job_.squares() - block * block_squares_));
  }

  // Writes a square's row of each point of its block.
  void spread(int64_t square, float* points) const {
    const auto [image, top, left] = corner_of(square);
    const int64_t channels = job_.channels;
    const int64_t row_stride = job_.row_stride;
    const int64_t plane = plane_;
    const float* from =
        operands_.get<float>(Job::kInput) + image * job_.image_stride + top * row_stride + left * channels;
    float* to = points + square % block_squares_ * job_.point_stride();
    for_each_vector(channels, [&](int64_t i, int64_t n) ORTMLX_INLINED {
      transform<4, 4>([&](int row, int column)
                          ORTMLX_INLINED { return load(kFloats, from + row * row_stride + column * channels + i, n); },
                      [](const auto& in, const auto& out) ORTMLX_INLINED {
                        out(0, in(0) - in(2));
                        out(1, in(1) + in(2));
                        out(2, in(2) - in(1));
                        out(3, in(1) - in(3));
                      },
                      [&](int row, int column, Floats x)
                          ORTMLX_INLINED { hn::StoreU(x, kFloats, to + (4 * row + column) * plane + i); });
    });
  }

  // `count` elements of each tap.
  static void spread_weights(float* to, const T* from, int64_t tap_stride, int count) {
    for (int i = 0; i < count; i += kLanes) {
      transform<3, 4>([&](int row, int column)
                          ORTMLX_INLINED { return load_floats(from + (3 * row + column) * tap_stride + i, kLanes); },
                      [](const auto& in, const auto& out) ORTMLX_INLINED {
                        const Floats ends = (in(0) + in(2)) * splat(0.5F);
                        out(0, in(0));
                        out(1, hn::MulAdd(in(1), splat(0.5F), ends));
                        out(2, hn::NegMulAdd(in(1), splat(0.5F), ends));
                        out(3, in(2));
                      },
                      [&](int row, int column, Floats x)
                          ORTMLX_INLINED { hn::StoreU(x, kFloats, to + (4 * row + column) * kWeightPlane + i); });
    }
  }

  // One panel of columns for one block.
  void convolve(int64_t block, int column, const float* points, float* scratch) {
    float* sums = scratch + kPoints * kWeightPlane;
    const int squares = squares_in(block);
    const int64_t channels = job_.channels;
    const int64_t stride = job_.point_stride();
    const int64_t plane = plane_;
    const int columns = std::min(kPanel, job_.columns - column);
    const T* weights = operands_.get<T>(Job::kWeights) + Job::kTaps * channels * column;
    Tile tile{};
    tile.runs = &kOneRun;
    tile.run_count = 1;
    tile.columns = round_up(columns, kLanes);
    tile.result_stride = kPanel;
    tile.finishes = false;
    for (int64_t start = 0; start < channels; start += tile.run_length) {
      tile.run_length = static_cast<int>(ceil_div(channels - start, ceil_div<int64_t>(channels - start, kMostDepth)));
      tile.continues = start > 0;
      spread_weights(scratch, weights + start * tile.columns, channels * tile.columns, tile.run_length * tile.columns);
      for (int64_t point = 0; point < kPoints; ++point) {
        tile.panel = scratch + point * kWeightPlane;
        // Each of the first points fetches one tap of the weights that come next.
        const int64_t next = start + tile.run_length < channels ? start + tile.run_length : Job::kTaps * channels;
        tile.prefetch = reinterpret_cast<uintptr_t>(weights + (next + point * channels) * tile.columns);
        tile.prefetch_step =
            point < Job::kTaps ? ceil_div<int>(tile.columns * sizeof(T), ceil_div(squares, kTileRows)) : 0;
        for (int row = 0, height = 0; row < squares; row += height) {
          height = next_tile_rows(squares - row);
          for (int i = 0; i < height; ++i) tile.left[i] = points + point * plane + (row + i) * stride + start;
          tile.result = sums + point * kSumPlane + int64_t{row} * kPanel;
          multiply<FloatTerms>(tile, height);
          tile.prefetch += int64_t{tile.run_length} * tile.prefetch_step;
        }
      }
    }
    for (int i = 0; i < squares; ++i) gather(block * block_squares_ + i, sums + int64_t{i} * kPanel, column, columns);
  }

  // Turns the sums of a square into its results.
  void gather(int64_t square, const float* sums, int first_column, int columns) {
    const auto [image, top, left] = corner_of(square);
    const int64_t pixel_stride = job_.columns;
    const int64_t row_stride = job_.width * pixel_stride;
    const int64_t corner = (image * job_.height + top) * row_stride + left * pixel_stride + first_column;
    const int height = top + 1 < job_.height ? 2 : 1;
    const int width = left + 1 < job_.width ? 2 : 1;
    float* result = operands_.get<float>(Job::kResult) + corner;
    const float* bias = operands_.get<float>(Job::kBias);
    const float* residual = operands_.get<float>(Job::kResidual);
    const bool is_relu = job_.activation == Activation::relu;
    const Floats alpha = splat(job_.alpha);
    Floats zeros = splat(0);
    for_each_vector(columns, [&](int64_t i, int64_t n) ORTMLX_INLINED {
      const Floats offset = bias == nullptr ? splat(0) : load(kFloats, bias + first_column + i, n);
      transform<4, 2>([&](int row, int column)
                          ORTMLX_INLINED { return hn::LoadU(kFloats, sums + (4 * row + column) * kSumPlane + i); },
                      [](const auto& in, const auto& out) ORTMLX_INLINED {
                        out(0, in(0) + in(1) + in(2));
                        out(1, in(1) - in(2) - in(3));
                      },
                      [&](int row, int column, Floats y) ORTMLX_INLINED {
                        if (row >= height || column >= width) return;
                        const int64_t at = row * row_stride + column * pixel_stride + i;
                        zeros = hn::MulAdd(n == kLanes ? y : hn::IfThenElseZero(hn::FirstN(kFloats, n), y), splat(0),
                                           zeros);
                        y = hn::MulAdd(y, alpha, offset);
                        if (residual != nullptr) y += load(kFloats, residual + corner + at, n);
                        store(kFloats, is_relu ? at_least(y, 0) : y, result + at, n);
                      });
    });
    if (!hn::AllFalse(kFloats, hn::IsNaN(zeros))) is_finite_ = false;
    for (int row = 0; row < height && job_.activation > Activation::relu; ++row) {
      activate(result + row * row_stride, result + row * row_stride, columns, job_.activation, width, pixel_stride);
    }
  }

  const Job& job_;
  const Operands& operands_;
  int block_squares_ = job_.block_squares();
  int64_t plane_ = job_.point_plane();
  std::atomic<bool> is_finite_ = true;
};

bool convolve_in_squares(const Job& job, const Operands& operands, const Threads& threads) {
  if (job.weight_type == Type::f16) return Convolver<hwy::float16_t>(job, operands).run(threads);
  if (job.weight_type == Type::bf16) return Convolver<hwy::bfloat16_t>(job, operands).run(threads);
  return Convolver<float>(job, operands).run(threads);
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

// An infinite term would cancel itself, so any sum that is not finite sends the whole job the direct way.
steps::Kernel make_kernel(const WinogradJob& job, steps::Kernel direct) {
  return [job, direct = std::move(direct), run = ORTMLX_DISPATCH(convolve_in_squares)](const steps::Operands& operands,
                                                                                       const steps::Frame& frame) {
    if (!run(job, operands, frame.threads)) direct(operands, frame);
  };
}

}  // namespace ortmlx::cpu
#endif
