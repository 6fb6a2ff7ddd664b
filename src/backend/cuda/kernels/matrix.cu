// Matrix products and convolutions on the tensor cores, with their epilogue.
#include <cooperative_groups.h>

#include "backend/cuda/kernels/tile_copier.cuh"
#include "backend/cuda/kernels/tile_sums.cuh"

namespace ortmlx::cuda {
namespace {

constexpr int kMaxSplits = 8;

// Turns sums into results, each thread a vector of several rows. The splits of a tile share out its rows.
template <class Shape>
class Epilogue {
 public:
  ORTMLX_DEVICE Epilogue(const TilePlan& plan, const Operands& operands, const TilePlace<Shape>& place)
      : plan_(plan), job_(plan.job), operands_(operands) {
    const int rows_per_split = Shape::kRows / plan.splits;
    count_ = min(job_.columns - place.first_column - column(), kLength);
    begin_ = place.split * rows_per_split + threadIdx.x / kThreadsPerRow;
    end_ = count_ > 0 ? min((place.split + 1) * rows_per_split, job_.rows - place.first_row) : 0;
    corner_ = place.at.of[0] + place.first_row * job_.result_stride + place.first_column + column();
    bias_at_ = operands.get<T>(3) + place.at.of[3] + place.first_column + column();
  }

  ORTMLX_DEVICE void prefetch_bias() const {
    if (job_.has_bias && count_ > 0 && threadIdx.x < kThreadsPerRow) prefetch(bias_at_);
  }

  // Starts to load the bias and the residual.
  ORTMLX_DEVICE void fetch() {
    if (job_.has_bias) bias_ = load<kLength>(bias_at_, count_);
    if (!job_.has_residual) return;
#pragma unroll 1
    for (int row = begin_; row < end_; row += kRowStep) {
      const T* from = operands_.get<T>(4) + corner_ + row * job_.result_stride;
      if (is_aligned<Vector>(from)) copy_async(shared_address(residual(row)), from, count_ * sizeof(T));
      else store(residual(row), load<kLength>(from, count_), kLength);
    }
    close_copy_group();
  }

  ORTMLX_DEVICE void finish() const {
    await_sums();
    await_copy_groups<0>();
    const auto alpha = static_cast<float>(job_.alpha);
    const auto offsets = converted<float>(bias_);
#pragma unroll 1
    for (int row = begin_; row < end_; row += kRowStep) {
      auto y = total_of(shared_memory<float>() + row * Shape::kSumStride + column());
#pragma unroll
      for (int i = 0; i < kLength; ++i) y.at[i] = y.at[i] * alpha + offsets.at[i];
      if (job_.has_residual) add_to(y, read_pack<Vector>(residual(row)));
      activate(y, job_.activation);
      store(operands_.get<T>(0) + corner_ + row * job_.result_stride, converted<T>(y), count_);
    }
#if __CUDA_ARCH__ >= 900
    // A block's shared memory must outlive its readers.
    if (plan_.splits > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

 private:
  using T = typename Shape::T;
  static constexpr int kLength = kVector<T>;
  static constexpr int kThreadsPerRow = Shape::kColumns / kLength;
  static constexpr int kRowStep = Shape::kThreads / kThreadsPerRow;
  using Vector = Pack<T, kLength>;
  using Sums = Pack<float, kLength>;

  static ORTMLX_DEVICE int column() { return threadIdx.x % kThreadsPerRow * kLength; }
  static ORTMLX_DEVICE T* residual(int row) {
    return reinterpret_cast<T*>(shared_memory<char>() + Shape::kResidualAt) + row * Shape::kColumns + column();
  }

  ORTMLX_DEVICE void await_sums() const {
#if __CUDA_ARCH__ >= 900
    if (plan_.splits > 1) return cooperative_groups::cluster_group::sync();
#endif
    __syncthreads();
  }

  ORTMLX_DEVICE Sums total_of(float* own) const {
#if __CUDA_ARCH__ >= 900
    if (plan_.splits > 1) {
      Sums total{};
#pragma unroll 4
      for (int split = 0; split < plan_.splits; ++split) {
        add_to(total, read_pack<Sums>(cooperative_groups::cluster_group::map_shared_rank(own, split)));
      }
      return total;
    }
#endif
    return read_pack<Sums>(own);
  }

  const TilePlan& plan_;
  const MatrixJob& job_;
  const Operands& operands_;
  int count_, begin_, end_;
  int64_t corner_;
  const T* bias_at_;
  Vector bias_{};
};

// Calls body(step, stage, round). A lone warp pays some ten cycles for each dependent instruction, so loops that
// do little else are unrolled until the stages' addresses are constants.
template <class Shape, bool kUnrolls, class Body>
ORTMLX_DEVICE void for_each_step(int steps, Body body) {
#pragma unroll 1
  for (int round = 0, step = 0;; ++round) {
#pragma unroll(kUnrolls ? Shape::kStages : 1)
    for (int stage = 0; stage < Shape::kStages; ++stage) {
      body(step, stage, round);
      if (++step == steps) return;
    }
  }
}

// All warps copy and multiply, a few stages apart.
template <class Shape>
ORTMLX_DEVICE void run_in_step(const TilePlan& plan, const Operands& operands) {
  constexpr int kAhead = Shape::kStages - 1 - TileSums<Shape>::kInFlight;
  const TilePlace<Shape> place(plan);
  const TileCopier<Shape> copier(plan, operands, place);
  copier.begin(min(kAhead, place.steps));
#pragma unroll 1
  for (int step = 0; step < min(kAhead, place.steps); ++step) copier.copy_left(step, step);
  TileSums<Shape> sums;
  for_each_step<Shape, false>(place.steps, [&](int step, int stage, int round) {
    Shape::filled(stage).await(round);
    if (!plan.left.is_valid) publish_shared_memory();
    __syncthreads();
    sums.start_stage(stage);
    if (step + kAhead < place.steps) {
      const int free_stage = stage + kAhead - (stage + kAhead < Shape::kStages ? 0 : Shape::kStages);
      copier.copy_right(step + kAhead, free_stage);
      copier.copy_left(step + kAhead, free_stage);
    }
    sums.finish_stage(stage, plan.allow_tf32);
  });
  Epilogue<Shape> epilogue(plan, operands, place);
  sums.store([&] { epilogue.fetch(); });
  epilogue.finish();
}

// The copying warps run ahead as far as there are free stages.
template <class Shape>
ORTMLX_DEVICE void run_with_copiers(const TilePlan& plan, const Operands& operands) {
  constexpr int kStages = Shape::kStages;
  const TilePlace<Shape> place(plan);
  Epilogue<Shape> epilogue(plan, operands, place);
  // The shuffle tells the compiler that whole warps take each branch.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
  if (warp >= Shape::kMultipliers / kWarp) {
    const TileCopier<Shape> copier(plan, operands, place);
    copier.begin(min(kStages, place.steps));
    if (!plan.left.is_valid) {
      for_each_step<Shape, false>(place.steps, [&](int step, int stage, int round) {
        if (round > 0) Shape::freed(stage).await(round - 1);
        if (round > 0) copier.copy_right(step, stage);
        copier.copy_left(step, stage);
      });
    } else if (warp == Shape::kMultipliers / kWarp && elect_one()) {
      for_each_step<Shape, true>(place.steps, [&](int step, int stage, int round) {
        if (round > 0) Shape::freed(stage).await(round - 1);
        if (round > 0) copier.copy_right_box(step, stage);
        copier.copy_left_box(step, stage);
      });
    }
    __syncwarp();
    epilogue.fetch();
  } else {
    epilogue.prefetch_bias();
    await_inputs();
    epilogue.fetch();
    TileSums<Shape> sums;
    const bool reports = threadIdx.x % kWarp == 0;
    for_each_step<Shape, TileSums<Shape>::kByGroups>(place.steps, [&](int step, int stage, int round) {
      Shape::filled(stage).await(round);
      if (!plan.left.is_valid) publish_shared_memory();
      sums.start_stage(stage);
      sums.finish_stage(stage, plan.allow_tf32);
      __syncwarp();
      if (reports && step >= sums.kInFlight) Shape::freed((stage + kStages - sums.kInFlight) % kStages).arrive();
    });
    sums.store([] {});
  }
  epilogue.finish();
}

template <class Shape>
__global__ __launch_bounds__(Shape::kThreads,
                             Shape::kBlocksAtOnce) void multiply_tiles(const __grid_constant__ TilePlan plan,
                                                                       const __grid_constant__ Operands operands) {
  if (threadIdx.x < Shape::kStages) {
    Shape::filled(threadIdx.x).prepare(plan.left.is_valid ? 1 : Shape::kCopiers);
    Shape::freed(threadIdx.x).prepare(Shape::kMultipliers / kWarp);
    publish_shared_memory();
  }
  __syncthreads();
  if constexpr (Shape::kHasCopiers) run_with_copiers<Shape>(plan, operands);
  else run_in_step<Shape>(plan, operands);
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
  int rows, columns, threads, shared_bytes;
  void (*kernel)(TilePlan, Operands);
};

template <class T, int kRows, int kColumns>
Variant variant() {
  using Shape = TileShape<T, kRows, kColumns>;
  return {kRows, kColumns, Shape::kThreads, Shape::kSharedBytes, multiply_tiles<Shape>};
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

// Of operand 1 or 2. Layouts that a map cannot express are left to the threads.
FactorMap map_of(const Gpu& gpu, const MatrixJob& job, const Operands& operands, int operand, int tile_rows) {
  FactorMap factor{};
  const auto size = static_cast<uint32_t>(size_of(job.type));
  const int rows = operand == 1 ? job.rows : job.columns;
  const int64_t stride = rows == 1 ? kVectorBytes : (operand == 1 ? job.left_stride : job.right_stride);
  const int64_t batch_stride = job.batch.strides[operand][0];
  if (!gpu.has_hopper_features() || (operand == 1 && job.windowed) || job.batch.rank > 1 || stride <= 0 ||
      batch_stride < 0)
    return factor;
  factor.is_batched = batch_stride > 0;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(job.depth), static_cast<cuuint64_t>(rows),
                              static_cast<cuuint64_t>(factor.is_batched ? job.batch.count : 1)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(stride) * size,
                                static_cast<cuuint64_t>(factor.is_batched ? batch_stride : stride * rows) * size};
  const cuuint32_t box[] = {kStageDepthBytes / size, static_cast<cuuint32_t>(tile_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  factor.is_valid = encode(&factor.map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 3,
                           operands.at[operand], sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  return factor;
}

// The time of the busiest multiprocessor, from rates measured on Hopper.
double estimated_cycles(const Gpu& gpu, const MatrixJob& job, const Tiling& tiling) {
  const double area = tiling.rows * tiling.columns;
  const double products = job.type != Type::f32 ? area / 24 : area / (gpu.settings.allow_tf32 ? 8 : 3);
  const double step = std::max(products, (tiling.rows + tiling.columns) * kStageDepthBytes / 40.0);
  const double ending = 500 + area / 4 + (tiling.splits > 1 ? 1200 + 200 * tiling.splits : 0);
  const auto blocks = static_cast<double>(ceil_div<int64_t>(tiling.blocks, gpu.multiprocessors));
  return blocks * (ceil_div(step_count(job), tiling.splits) * step + ending);
}

}  // namespace

std::vector<Tiling> tilings(const Gpu& gpu, const MatrixJob& job) {
  const int steps = step_count(job);
  std::vector<Tiling> all;
  for (const Variant& shape : variants(job.type)) {
    const int64_t tiles = job.batch.count * ceil_div(job.rows, shape.rows) * ceil_div(job.columns, shape.columns);
    for (int splits = 1; splits <= (gpu.has_hopper_features() ? kMaxSplits : 1); splits *= 2) {
      const bool all_have_work = (splits - 1) * ceil_div(steps, splits) < steps;
      const bool is_crowded = splits > 1 && tiles * splits > 2 * gpu.multiprocessors;
      if (shape.shared_bytes > gpu.shared_bytes || !all_have_work || is_crowded) continue;
      Tiling& tiling = all.emplace_back(Tiling{shape.rows, shape.columns, splits, tiles * splits});
      tiling.cycles = estimated_cycles(gpu, job, tiling);
    }
  }
  std::ranges::sort(all, {}, &Tiling::cycles);
  return all;
}

void multiply(const Gpu& gpu, const MatrixJob& job, const Tiling& tiling, const Operands& operands, Queue& queue) {
  TilePlan plan{map_of(gpu, job, operands, 1, tiling.rows),
                map_of(gpu, job, operands, 2, tiling.columns),
                job,
                Divisor(tiling.splits),
                Divisor(ceil_div(job.columns, tiling.columns)),
                Divisor(ceil_div(job.rows, tiling.rows))};
  if (job.windowed) {
    plan.channel = Divisor(job.window.channels);
    for (int axis = 0; axis < 3; ++axis) {
      plan.tap[axis] = Divisor(job.window.kernel[axis]);
      plan.position[axis] = Divisor(job.window.output[axis]);
    }
  }
  plan.left.is_valid &= plan.right.is_valid;
  plan.splits = tiling.splits;
  plan.steps_per_split = ceil_div(step_count(job), tiling.splits);
  plan.allow_tf32 = gpu.settings.allow_tf32;
  const auto fits = [&](const Variant& each) { return each.rows == tiling.rows && each.columns == tiling.columns; };
  const Variant& shape = *std::ranges::find_if(variants(job.type), fits);
  queue.launch(shape.kernel, {tiling.blocks, shape.threads, shape.shared_bytes, tiling.splits}, plan, operands);
}

void activate_in_place(Queue& queue, void* data, int64_t count, Type type, Activation kind) {
  with_float_type(type, [&]<class T>(T) {
    queue.launch(activate_all<T>, Grid::covering(count / kVector<T>, 256), static_cast<T*>(data), count, kind);
  });
}

}  // namespace ortmlx::cuda
