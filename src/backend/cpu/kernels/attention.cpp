// Attention a few queries at a time, so that their scores never leave the cache.
#include <array>

#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/attention.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Job = AttentionJob;

constexpr int kQueryBlock = 8 * kTileRows;
constexpr int64_t kOneRun = 0;

// Works through blocks of queries, packing a head's keys and values when it first meets that head.
class Worker {
 public:
  Worker(const Job& job, const Operands& operands)
      : job_(job),
        operands_(operands),
        padded_keys_(round_up(job.keys, kLanes)),
        // An odd number of vectors keeps the rows of scores out of each other's cache sets.
        score_stride_(padded_keys_ | kLanes),
        keys_(thread_scratch(padded_keys_ * job.depth + int64_t{job.keys} * round_up(job.width, kLanes) +
                             kQueryBlock * score_stride_)),
        values_(keys_ + padded_keys_ * job.depth),
        scores_(values_ + int64_t{job.keys} * round_up(job.width, kLanes)) {}

  void run(int64_t head, int first_query) {
    if (head != head_) pack(head);
    const int queries = std::min(kQueryBlock, job_.queries - first_query);
    const Sight& sight = job_.sight;
    const int seen = std::min(job_.keys, round_up(sight.last(first_query + queries - 1, job_.keys), kPanel));
    Tile scoring{};
    scoring.alpha = job_.scale;
    scoring.residual_stride = job_.row_strides[Job::kMask];
    const float* mask = operands_.at[Job::kMask] == nullptr ? nullptr : row(Job::kMask, first_query);
    multiply_block(scoring, {row(Job::kQueries, first_query), job_.row_strides[Job::kQueries]}, keys_,
                   {scores_, score_stride_}, mask, queries, job_.depth, job_.depth, seen);

    float sums[kQueryBlock];
    for (int i = 0; i < queries; ++i) {
      float* scores = scores_ + i * score_stride_;
      const int first = sight.first(first_query + i, job_.keys);
      const int last = sight.last(first_query + i, job_.keys);
      sums[i] = exponentiate_row(scores + first, scores + first, last - first);
      std::fill_n(scores, first, 0.0F);
      std::fill(scores + last, scores + seen, 0.0F);
      if (job_.zero_undefined_rows && std::isnan(sums[i])) {
        std::fill_n(scores, job_.keys, 0.0F);
        sums[i] = 1;
      }
    }
    multiply_block({}, {scores_, score_stride_}, values_,
                   {row(Job::kResult, first_query), job_.row_strides[Job::kResult]}, nullptr, queries, job_.keys, seen,
                   job_.width);
    for (int i = 0; i < queries; ++i) {
      float* result = row(Job::kResult, first_query + i);
      const Floats gain = splat(1 / sums[i]);
      map(result, result, job_.width, [&](Floats x) ORTMLX_INLINED { return x * gain; });
    }
  }

 private:
  struct Rows {
    float* first;
    int64_t stride;
  };

  float* row(Job::Operand operand, int64_t index) const {
    return operands_.get<float>(operand) + at_.of[operand] + index * job_.row_strides[operand];
  }

  void pack(int64_t head) {
    head_ = head;
    at_ = job_.heads.at(head);
    for (int key = 0; key < job_.keys; key += kPanel) {
      const int count = std::min(kPanel, job_.keys - key);
      const int width = round_up(count, kLanes);
      float* panel = keys_ + int64_t{key} * job_.depth;
      if (count < width) std::fill_n(panel, int64_t{width} * job_.depth, 0.0F);
      transpose(panel, width, row(Job::kKeys, key), job_.row_strides[Job::kKeys], count, job_.depth);
    }
    for (int column = 0; column < job_.width; column += kPanel) {
      pack_panel(values_ + int64_t{column} * job_.keys, row(Job::kValues, 0) + column, job_.row_strides[Job::kValues],
                 job_.keys, std::min(kPanel, job_.width - column));
    }
  }

  static void multiply_block(Tile tile, Rows left, const float* packed, Rows result, const float* residual, int rows,
                             int packed_depth, int depth, int columns) {
    tile.runs = &kOneRun;
    tile.run_count = 1;
    tile.run_length = depth;
    tile.result_stride = result.stride;
    for (int column = 0; column < columns; column += kPanel) {
      tile.panel = packed + int64_t{column} * packed_depth;
      tile.prefetch = reinterpret_cast<uintptr_t>(tile.panel);
      tile.columns = std::min(kPanel, columns - column);
      for (int first = 0, height = 0; first < rows; first += height) {
        height = next_tile_rows(rows - first);
        for (int i = 0; i < height; ++i) tile.left[i] = left.first + (first + i) * left.stride;
        tile.result = result.first + first * result.stride + column;
        if (residual != nullptr) tile.residual = residual + first * tile.residual_stride + column;
        multiply<FloatTerms>(tile, height);
      }
    }
  }

  const Job& job_;
  const Operands& operands_;
  int64_t padded_keys_, score_stride_;
  float *keys_, *values_, *scores_;
  int64_t head_ = -1;
  Offsets<Job::kOperands> at_{};
};

void attend(const Job& job, const Operands& operands, const Frame& frame) {
  // With enough heads to go round, no two threads pack the same one.
  const int blocks = ceil_div(job.queries, kQueryBlock);
  const int per_unit = job.heads.count * 4 >= max_tasks() ? blocks : 1;
  const double cycles = 1.0 * per_unit * std::clamp(job.queries, 16, kQueryBlock) * job.keys *
                        (job.depth + job.width + 32) / (2 * kLanes);
  parallel_for(frame.threads, job.heads.count * blocks / per_unit, cycles, [&](int64_t first, int64_t last) {
    Worker worker(job, operands);
    for (int64_t block = first * per_unit; block < last * per_unit; ++block) {
      worker.run(block / blocks, static_cast<int>(block % blocks) * kQueryBlock);
    }
  });
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::AttentionJob& job) { return bind_job(ORTMLX_DISPATCH(attend), job); }

}  // namespace ortmlx::cpu
#endif
