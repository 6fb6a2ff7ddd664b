// Matrix products and convolutions in float32.
#include <array>

#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/matrix.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

// A slice of a panel stays in the second-level cache while every row of a block passes over it, with
// room beside it for the next slice.
constexpr int kSliceBytes = 192 << 10;
constexpr int kMaxDepth = kSliceBytes / (kPanel * sizeof(float));
constexpr int kMaxBlockRows = 384;

// A unit of work is one panel for one block of rows.
class Multiplier {
 public:
  explicit Multiplier(const MatrixJob& job)
      : job_(job), depth_(std::ssize(job.runs) * job.run_length), panels_(ceil_div(job.columns, kPanel)) {
    const int pieces = ceil_div(job.run_length, kMaxDepth);
    const int length = ceil_div(job.run_length, pieces);
    const auto run_count = static_cast<int>(job.runs.size());
    const int together = pieces > 1 ? 1 : ceil_div(run_count, ceil_div(run_count, kMaxDepth / length));
    for (int run = 0; run < run_count; run += together) {
      for (int start = 0; start < job.run_length; start += length) {
        slices_.push_back({run, std::min(together, run_count - run), start, std::min(length, job.run_length - start)});
      }
    }
    // When the whole right factor stays in cache, short blocks write the result in order and share out well.
    const bool stays_cached = job.unpacked_stride == 0 && depth_ * job.columns * sizeof(float) <= 2 * kSliceBytes;
    const int64_t longest = stays_cached ? 8 * kTileRows : kMaxBlockRows;
    block_rows_ = round_up<int64_t>(ceil_div(job.rows.count, ceil_div(job.rows.count, longest)), kTileRows);
    blocks_ = ceil_div(job.rows.count, block_rows_);
  }

  void operator()(const Operands& operands, const Frame& frame) const {
    const auto rows = static_cast<double>(std::clamp<int64_t>(job_.rows.count, 4, block_rows_));
    const double cycles =
        rows * static_cast<double>(depth_ + 16) * ceil_div(std::min(job_.columns, kPanel), kLanes) / 2;
    parallel_for(frame.threads, job_.batch.count * blocks_ * panels_, cycles, [&](int64_t first, int64_t last) {
      for (int64_t unit = first; unit < last;) {
        const auto panel = static_cast<int>(unit % panels_);
        const auto count = static_cast<int>(std::min<int64_t>(panels_ - panel, last - unit));
        run_block(operands, unit / panels_, panel, panel + count);
        unit += count;
      }
    });
  }

 private:
  struct Slice {
    int first_run, run_count, start, length;
  };

  const float* as_floats(const std::byte* slice, int64_t count) const {
    if (job_.factor_type == Type::f32) return reinterpret_cast<const float*>(slice);
    float* wide = thread_scratch(size_t{kMaxDepth} * kPanel);
    if (job_.factor_type == Type::f16) widen(wide, reinterpret_cast<const hwy::float16_t*>(slice), count);
    else widen(wide, reinterpret_cast<const hwy::bfloat16_t*>(slice), count);
    return wide;
  }

  const float* packed(const float* corner, int depth, int columns) const {
    float* slice = thread_scratch(size_t{kMaxDepth} * kPanel);
    pack_panel(slice, corner, job_.unpacked_stride, depth, columns);
    return slice;
  }

  void run_block(const Operands& operands, int64_t block, int first_panel, int last_panel) const {
    const auto at = job_.batch.at(block / blocks_);
    const int64_t first_row = block % blocks_ * block_rows_;
    const auto rows = static_cast<int>(std::min(block_rows_, job_.rows.count - first_row));
    const float* left[kMaxBlockRows];
    for (int row = 0; row < rows; ++row)
      left[row] = operands.get<float>(1) + at.of[1] + job_.rows.at(first_row + row).of[0];

    const auto element_size = static_cast<int64_t>(size_of(job_.factor_type));
    const std::byte* factor = operands.get<std::byte>(2) + (at.of[2] + first_panel * depth_ * kPanel) * element_size;
    Tile tile{};
    tile.result_stride = tile.residual_stride = job_.result_stride;
    tile.alpha = job_.alpha;
    tile.relu = job_.activation == Activation::relu;
    for (int column = first_panel * kPanel; column < std::min(last_panel * kPanel, job_.columns); column += kPanel) {
      tile.columns = std::min(kPanel, job_.columns - column);
      tile.bias = operands.at[3] == nullptr ? nullptr : operands.get<float>(3) + at.of[3] + column;
      const int width = round_up(tile.columns, kLanes);
      for (const Slice& slice : slices_) {
        const int64_t depth = int64_t{slice.run_count} * slice.length;
        tile.runs = &job_.runs[slice.first_run];
        tile.run_count = slice.run_count;
        tile.run_length = slice.length;
        tile.continues = &slice != &slices_.front();
        tile.finishes = &slice == &slices_.back();
        tile.panel = job_.unpacked_stride == 0
                         ? as_floats(factor, depth * width)
                         : packed(operands.get<float>(2) + at.of[2] + slice.start * job_.unpacked_stride + column,
                                  slice.length, tile.columns);
        factor += depth * width * element_size;
        // One tile reads the panel only once, so fetching far ahead would only take turns with it. A single row
        // reads in several places at once, and fetches the same places of the next slice.
        const bool streams = rows <= kTileRows;
        tile.prefetch =
            reinterpret_cast<uintptr_t>(streams && rows > 1 ? factor - depth * width * element_size + 4096 : factor);
        tile.prefetch_step = static_cast<int>(
            streams ? width * element_size
                    : std::min<int64_t>(ceil_div<int64_t>(width * element_size, ceil_div(rows, kTileRows)), 64));
        for (int row = 0, height = 0; row < rows; row += height) {
          height = next_tile_rows(rows - row);
          for (int i = 0; i < height; ++i) tile.left[i] = left[row + i] + slice.start;
          const int64_t offset = at.of[0] + (first_row + row) * job_.result_stride + column;
          tile.result = operands.get<float>(0) + offset;
          tile.residual = operands.at[4] == nullptr ? nullptr : operands.get<float>(4) + offset;
          multiply_(tile, height);
          if (tile.finishes && job_.activation > Activation::relu) {
            activate(tile.result, tile.result, tile.columns, job_.activation, height, job_.result_stride);
          }
          tile.prefetch += depth * tile.prefetch_step;
        }
      }
    }
  }

  MatrixJob job_;
  void (*multiply_)(const Tile&, int) = job_.of_bytes ? byte_multiplier(job_.has_small_bytes) : multiply<FloatTerms>;
  int64_t depth_;
  int panels_;
  std::vector<Slice> slices_;
  int64_t block_rows_, blocks_;
};

Kernel make_multiplier(const MatrixJob& job) { return Multiplier(job); }

PanelShape own_panel_shape() { return {kLanes, kPanel}; }

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

PanelShape panel_shape() { return ORTMLX_DISPATCH(own_panel_shape)(); }

steps::Kernel make_kernel(const MatrixJob& job) { return ORTMLX_DISPATCH(make_multiplier)(job); }

}  // namespace ortmlx::cpu
#endif
