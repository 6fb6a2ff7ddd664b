// Matrix products and convolutions on the tensor cores, with their epilogue.
#include <cooperative_groups.h>

#include <algorithm>
#include <cfloat>

#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {
namespace {

// A stage holds this much of the depth of each row of both factors.
constexpr int kStageDepthBytes = 128;
constexpr int kVectorsPerRow = kStageDepthBytes / kVectorBytes;
constexpr int kMaxSplits = 8;

// All but the largest tile leave room for a second block, which may belong to the next kernel.
constexpr int stage_count(int rows, int columns) {
  return rows + columns > 256 ? 4 : (96 << 10) / ((rows + columns) * kStageDepthBytes);
}

// Sums leave through shared memory, where this padding spreads their rows over the banks.
constexpr int sum_stride(int columns) { return columns + 8; }

constexpr int shared_bytes(int rows, int columns, int element_size) {
  return std::max(stage_count(rows, columns) * (rows + columns) * kStageDepthBytes,
                  rows * (sum_stride(columns) * 4 + columns * element_size));
}

struct Plan {
  MatrixJob job;
  Divisor split, column_tile, row_tile, channel, tap[3], position[3];
  int splits, steps_per_split;
  bool allow_tf32;
};

// One block's tile. Each warp owns 16 of its rows.
template <class T, int kRows, int kColumns>
class Tile {
 public:
  static constexpr int kThreads = 2 * kRows;

  ORTMLX_DEVICE Tile(const Plan& plan, const Operands& operands) : plan_(plan), job_(plan.job), operands_(operands) {
    int index = static_cast<int>(blockIdx.x);
    split_ = plan.split.peel(index);
    first_column_ = plan.column_tile.peel(index) * kColumns;
    first_row_ = plan.row_tile.peel(index) * kRows;
    at_ = job_.batch.at(index);
    first_step_ = split_ * plan.steps_per_split;
    steps_ = min(plan.steps_per_split, ceil_div(job_.depth, kStageDepth) - first_step_);

    // Rows and columns past the end repeat the last one, and their sums are dropped.
#pragma unroll
    for (int i = 0; i < kRightCopies; ++i) {
      const int column = min(first_column_ + copied_row(i), job_.columns - 1);
      right_[i] = operands.get<T>(2) + at_.of[2] + column * job_.right_stride;
    }
#pragma unroll
    for (int i = 0; i < kLeftCopies; ++i) {
      int row = min(first_row_ + copied_row(i), job_.rows - 1);
      int64_t pixel = row;
      if (job_.windowed) {
#pragma unroll
        for (int axis = 2; axis >= 0; --axis) {
          origins_[i][axis] = plan.position[axis].peel(row) * job_.window.strides[axis] - job_.window.pads_before[axis];
        }
        pixel = pixel_index(row, origins_[i]);
      }
      left_[i] = operands.get<T>(1) + at_.of[1] + pixel * job_.left_stride;
    }
  }

  ORTMLX_DEVICE void run() {
    // Weights are on their way while the kernel before this one still runs.
    const int early = min(kAhead, steps_);
    if (!job_.right_is_constant) await_inputs();
    for (int step = 0; step < early; ++step) copy_right(step, step);
    if (job_.right_is_constant) {
      prefetch_weights();
      await_inputs();
    }
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      if (step < early) copy_left(step, step);
      close_copy_group();
    }

#pragma unroll 1
    for (int step = 0, stage = 0, free_stage = kAhead; step < steps_; ++step) {
      await_copy_groups<kAhead - 1>();
      if constexpr (kByGroups) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncthreads();
      if constexpr (kByGroups) multiply_as_group(stage);
      if (step + kAhead < steps_) {
        copy_left(step + kAhead, free_stage);
        copy_right(step + kAhead, free_stage);
      }
      close_copy_group();
      if constexpr (kByGroups) await_products<kInFlight>();
      else multiply_as_warp(stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
      free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
    }
    if constexpr (kByGroups) {
      await_products<0>();
#pragma unroll
      for (float& sum : sums_) asm volatile("" : "+f"(sum)::"memory");
    }
    __syncthreads();
    finish();
  }

 private:
  static constexpr bool kIsSingle = std::is_same_v<T, float>;
  static constexpr bool kByGroups = kHasWarpGroups && !kIsSingle;
  static constexpr int kStageDepth = kStageDepthBytes / sizeof(T);
  static constexpr int kStages = stage_count(kRows, kColumns);
  static constexpr int kInFlight = kByGroups && kStages > 3 ? 1 : 0;
  static constexpr int kAhead = kStages - 1 - kInFlight;
  static constexpr int kRowsPerCopy = kThreads / kVectorsPerRow;
  static constexpr int kLeftCopies = kRows / kRowsPerCopy;
  static constexpr int kRightCopies = kColumns / kRowsPerCopy;
  static constexpr int kSums = kColumns / 2;

  static ORTMLX_DEVICE int copied_row(int i) { return threadIdx.x / kVectorsPerRow + i * kRowsPerCopy; }

  // The left factor's rows come first in a stage, then the right one's.
  static ORTMLX_DEVICE uint32_t address(int stage, int row, int vector) {
    return shared_address(shared_memory<T>()) + (stage * (kRows + kColumns) + row) * kStageDepthBytes +
           (vector ^ (row & 7)) * kVectorBytes;
  }

  ORTMLX_DEVICE int64_t pixel_index(int image, const int (&at)[3]) const {
    const int* size = job_.window.input;
    return ((int64_t{image} * size[0] + at[0]) * size[1] + at[1]) * size[2] + at[2];
  }

  // Which elements of the depth this thread copies in a step.
  struct Share {
    int start, bytes;
  };

  ORTMLX_DEVICE Share share_of(int step) const {
    const int start = (first_step_ + step) * kStageDepth + threadIdx.x % kVectorsPerRow * kVector<T>;
    if (start >= job_.depth) return {0, 0};
    return {start, min(job_.depth - start, kVector<T>) * static_cast<int>(sizeof(T))};
  }

  ORTMLX_DEVICE void copy_right(int step, int stage) const {
    const Share share = share_of(step);
    const uint32_t to = address(stage, kRows + copied_row(0), threadIdx.x % kVectorsPerRow);
#pragma unroll
    for (int i = 0; i < kRightCopies; ++i) {
      copy_async(to + i * kRowsPerCopy * kStageDepthBytes, right_[i] + share.start, share.bytes);
    }
  }

  ORTMLX_DEVICE void copy_left(int step, int stage) const {
    const Share share = share_of(step);
    const uint32_t to = address(stage, copied_row(0), threadIdx.x % kVectorsPerRow);
    if (!job_.windowed) {
#pragma unroll
      for (int i = 0; i < kLeftCopies; ++i) {
        copy_async(to + i * kRowsPerCopy * kStageDepthBytes, left_[i] + share.start, share.bytes);
      }
      return;
    }
    int rest = share.start;
    const int channel = plan_.channel.peel(rest);
    int tap[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      tap[axis] = (axis == 0 ? rest : plan_.tap[axis].peel(rest)) * job_.window.dilations[axis];
    }
    const int64_t offset = pixel_index(0, tap) * job_.left_stride + channel;
#pragma unroll
    for (int i = 0; i < kLeftCopies; ++i) {
      bool is_inside = true;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        is_inside &= static_cast<unsigned>(origins_[i][axis] + tap[axis]) < job_.window.input[axis];
      }
      // No byte is read from outside.
      copy_async(to + i * kRowsPerCopy * kStageDepthBytes, left_[i] + offset, is_inside ? share.bytes : 0);
    }
  }

  // The first row of tiles brings what the stages have no room for as far as the L2 cache.
  ORTMLX_DEVICE void prefetch_weights() const {
    constexpr int kFarthest = 64;
    if (first_row_ != 0) return;
    if (job_.has_bias && threadIdx.x < kColumns && first_column_ + threadIdx.x < job_.columns) {
      prefetch(operands_.get<T>(3) + at_.of[3] + first_column_ + threadIdx.x);
    }
    for (int step = kAhead + threadIdx.x % kVectorsPerRow; step < min(steps_, kFarthest); step += kVectorsPerRow) {
#pragma unroll
      for (const T* row : right_) prefetch(row + (first_step_ + step) * kStageDepth);
    }
  }

  ORTMLX_DEVICE void multiply_as_group(int stage) {
    constexpr int kWidth = kColumns < 128 ? kColumns : 128;
    const uint64_t left = swizzled_rows(address(stage, threadIdx.x / 128 * 64, 0));
    const uint64_t right = swizzled_rows(address(stage, kRows, 0));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int vector = 0; vector < kVectorsPerRow; vector += 2) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kWidth) {
        group_multiply<T, kWidth>(sums_ + column / 2, left + vector, right + column * kVectorsPerRow + vector);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kPending>
  static ORTMLX_DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  // What TF32 drops of each float, rounded to TF32 in turn.
  static ORTMLX_DEVICE Fragments remainders(const Fragments& whole) {
    Fragments rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rest.at[i] = __float_as_uint(__uint_as_float(whole.at[i]) - __uint_as_float(whole.at[i] & 0xFFFFE000U)) + 0x1000U;
    }
    return rest;
  }

  // Calls use(index of the sums, left, right) for each 16 columns and 32 bytes of depth.
  template <class Use>
  ORTMLX_DEVICE void for_each_fragment(int stage, Use use) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int vector = 0; vector < kVectorsPerRow; vector += 2) {
      const Fragments left = load_fragments(address(stage, threadIdx.x / kWarp * 16 + lane % 16, vector + lane / 16));
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        use(column / 2, left,
            load_fragments(address(stage, kRows + column + lane / 16 * 8 + lane % 8, vector + lane / 8 % 2)));
      }
    }
  }

  static ORTMLX_DEVICE void add_product(float* sums, const Fragments& left, const Fragments& right) {
    warp_multiply<T>(sums, left, right.at[0], right.at[1]);
    warp_multiply<T>(sums + 4, left, right.at[2], right.at[3]);
  }

  ORTMLX_DEVICE void multiply_as_warp(int stage) {
    if (!kIsSingle || plan_.allow_tf32) {
      for_each_fragment(stage,
                        [&](int i, const auto& left, const auto& right) { add_product(sums_ + i, left, right); });
    } else if constexpr (kIsSingle) {
      // Three TF32 products give float32's accuracy. Tensor cores truncate their sums, so those stay short.
      float leading[kSums] = {};
      float trailing[kSums] = {};
      for_each_fragment(stage, [&](int i, const auto& left, const auto& right) {
        add_product(trailing + i, remainders(left), right);
        add_product(leading + i, left, right);
        add_product(trailing + i, left, remainders(right));
      });
      // An infinite factor makes NaN of the correction, but must leave the leading term as it is.
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] += leading[i] + fmaxf(trailing[i], -FLT_MAX);
    }
  }

  ORTMLX_DEVICE void await_other_splits() const {
#if __CUDA_ARCH__ >= 900
    if (plan_.splits > 1) return cooperative_groups::cluster_group::sync();
#endif
    __syncthreads();
  }

  ORTMLX_DEVICE Pack<float, kVector<T>> total_of(float* own) const {
    using Sums = Pack<float, kVector<T>>;
#if __CUDA_ARCH__ >= 900
    if (plan_.splits > 1) {
      Sums total{};
#pragma unroll 2
      for (int split = 0; split < plan_.splits; ++split) {
        add_to(total, read_pack<Sums>(cooperative_groups::cluster_group::map_shared_rank(own, split)));
      }
      return total;
    }
#endif
    return read_pack<Sums>(own);
  }

  // Regroups the sums so that each thread has whole vectors. The splits of a tile share out its rows.
  ORTMLX_DEVICE void finish() {
    constexpr int kLength = kVector<T>;
    constexpr int kStride = sum_stride(kColumns);
    constexpr int kRowStep = kThreads / (kColumns / kLength);
    using Vector = Pack<T, kLength>;
    float* sums = shared_memory<float>();
    T* residuals = reinterpret_cast<T*>(sums + kRows * kStride);
    const int column = threadIdx.x % (kColumns / kLength) * kLength;
    const int count = min(job_.columns - first_column_ - column, kLength);
    const int rows_per_split = kRows / plan_.splits;
    const int begin = split_ * rows_per_split + threadIdx.x / (kColumns / kLength);
    const int end = count > 0 ? min((split_ + 1) * rows_per_split, job_.rows - first_row_) : 0;
    const int64_t corner = at_.of[0] + first_row_ * job_.result_stride + first_column_ + column;

    if (job_.has_residual) {
#pragma unroll 1
      for (int row = begin; row < end; row += kRowStep) {
        const T* from = operands_.get<T>(4) + corner + row * job_.result_stride;
        T* to = residuals + row * kColumns + column;
        if (is_aligned<Vector>(from)) copy_async(shared_address(to), from, count * sizeof(T));
        else store(to, load<kLength>(from, count), kLength);
      }
      close_copy_group();
    }
    Vector bias{};
    if (job_.has_bias) bias = load<kLength>(operands_.get<T>(3) + at_.of[3] + first_column_ + column, count);

    const int lane = threadIdx.x % kWarp;
    float* own = sums + (threadIdx.x / kWarp * 16 + lane / 4) * kStride + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      *reinterpret_cast<float2*>(own + i % 4 * 4 * kStride + i / 4 * 8) = {sums_[i], sums_[i + 1]};
    }
    await_other_splits();
    await_copy_groups<0>();

    const auto alpha = static_cast<float>(job_.alpha);
    const auto offsets = converted<float>(bias);
#pragma unroll 1
    for (int row = begin; row < end; row += kRowStep) {
      auto y = total_of(sums + row * kStride + column);
#pragma unroll
      for (int i = 0; i < kLength; ++i) y.at[i] = y.at[i] * alpha + offsets.at[i];
      if (job_.has_residual) add_to(y, read_pack<Vector>(residuals + row * kColumns + column));
      activate(y, job_.activation);
      store(operands_.get<T>(0) + corner + row * job_.result_stride, converted<T>(y), count);
    }
    // A block's shared memory must outlive its readers.
    if (plan_.splits > 1) await_other_splits();
  }

  const Plan& plan_;
  const MatrixJob& job_;
  const Operands& operands_;
  int split_, first_column_, first_row_, first_step_, steps_;
  Offsets<4> at_;
  const T* left_[kLeftCopies];
  const T* right_[kRightCopies];
  int origins_[kLeftCopies][3];
  float sums_[kSums] = {};
};

template <class T, int kRows, int kColumns>
__global__ __launch_bounds__(2 * kRows, kColumns * sizeof(T) <= 128 || (sizeof(T) == 2 && kColumns == 128)
                                            ? 2
                                            : 1) void multiply_tiles(const __grid_constant__ Plan plan,
                                                                     const __grid_constant__ Operands operands) {
  Tile<T, kRows, kColumns>(plan, operands).run();
}

template <class T>
__global__ void activate_all(T* data, int64_t count, Activation kind) {
  await_inputs();
  for (int64_t first = first_item() * kVector<T>; first < count; first += item_stride() * kVector<T>) {
    const auto length = static_cast<int>(min(count - first, int64_t{kVector<T>}));
    auto y = converted<float>(load<kVector<T>>(data + first, length));
    activate(y, kind);
    store(data + first, converted<T>(y), length);
  }
}

struct Variant {
  int rows, columns;
  void (*kernel)(Plan, Operands);
};

template <class T, int kRows, int kColumns>
Variant variant() {
  return {kRows, kColumns, multiply_tiles<T, kRows, kColumns>};
}

const std::vector<Variant>& variants(Type type) {
  return *with_float_type(type, []<class T>(T) {
    static const std::vector<Variant> all = [] {
      std::vector list{variant<T, 64, 32>(), variant<T, 64, 64>(), variant<T, 128, 64>()};
      if constexpr (sizeof(T) == 2) {
        list.insert(list.end(), {variant<T, 64, 128>(), variant<T, 128, 128>(), variant<T, 128, 256>()});
      }
      return list;
    }();
    return &all;
  });
}

int step_count(const MatrixJob& job) {
  return ceil_div(job.depth, kStageDepthBytes / static_cast<int>(size_of(job.type)));
}

int64_t block_count(const MatrixJob& job, const Tiling& tiling) {
  return job.batch.count * ceil_div(job.rows, tiling.rows) * ceil_div(job.columns, tiling.columns) * tiling.splits;
}

// The time of the busiest multiprocessor, from rough rates for Hopper.
double estimated_cycles(const Gpu& gpu, const MatrixJob& job, const Tiling& tiling) {
  const double area = tiling.rows * tiling.columns;
  const double products = job.type != Type::f32 ? area / 28 : area / (gpu.allow_tf32 ? 12 : 4);
  const double step = std::max(products, (tiling.rows + tiling.columns) * kStageDepthBytes / 40.0);
  const double ending = 300 + area / 8 + (tiling.splits > 1 ? 900 : 0);
  const auto blocks = static_cast<double>(ceil_div<int64_t>(block_count(job, tiling), gpu.multiprocessors));
  return blocks * (ceil_div(step_count(job), tiling.splits) * step + ending);
}

}  // namespace

std::vector<Tiling> tilings(const Gpu& gpu, const MatrixJob& job) {
  const int steps = step_count(job);
  std::vector<Tiling> all;
  for (const auto& [rows, columns, kernel] : variants(job.type)) {
    if (shared_bytes(rows, columns, static_cast<int>(size_of(job.type))) > gpu.shared_bytes) continue;
    all.push_back({rows, columns, 1});
    for (int splits = 2; splits <= kMaxSplits && gpu.has_hopper_features(); splits *= 2) {
      const Tiling tiling{rows, columns, splits};
      const bool all_have_work = (splits - 1) * ceil_div(steps, splits) < steps;
      if (all_have_work && block_count(job, tiling) <= 2 * gpu.multiprocessors) all.push_back(tiling);
    }
  }
  std::ranges::stable_sort(all, {}, [&](const Tiling& tiling) { return estimated_cycles(gpu, job, tiling); });
  return all;
}

void multiply(const Gpu& gpu, const MatrixJob& job, const Tiling& tiling, const Operands& operands, Queue& queue) {
  Plan plan{job, Divisor(tiling.splits), Divisor(ceil_div(job.columns, tiling.columns)),
            Divisor(ceil_div(job.rows, tiling.rows))};
  if (job.windowed) {
    plan.channel = Divisor(job.window.channels);
    for (int axis = 0; axis < 3; ++axis) {
      plan.tap[axis] = Divisor(job.window.kernel[axis]);
      plan.position[axis] = Divisor(job.window.output[axis]);
    }
  }
  plan.splits = tiling.splits;
  plan.steps_per_split = ceil_div(step_count(job), tiling.splits);
  plan.allow_tf32 = gpu.allow_tf32;
  const auto fits = [&](const Variant& each) { return each.rows == tiling.rows && each.columns == tiling.columns; };
  const int bytes = shared_bytes(tiling.rows, tiling.columns, static_cast<int>(size_of(job.type)));
  queue.launch(std::ranges::find_if(variants(job.type), fits)->kernel,
               {block_count(job, tiling), 2 * tiling.rows, bytes, tiling.splits}, plan, operands);
}

void activate_in_place(Queue& queue, void* data, int64_t count, Type type, Activation kind) {
  with_float_type(type, [&]<class T>(T) {
    queue.launch(activate_all<T>, Grid::covering(count / kVector<T>, 256), static_cast<T*>(data), count, kind);
  });
}

}  // namespace ortmlx::cuda
