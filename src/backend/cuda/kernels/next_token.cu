// One step of decoding in one kernel: rotates, appends and attends. The heads that share a cache are the rows of one
// tile, and a block fetches its share of the past while the kernel before still computes them.
#include "backend/cuda/kernels/attention_tiles.cuh"
#include "backend/cuda/kernels/caches.cuh"

namespace ortmlx::cuda {
namespace {

using Job = CacheJob;

struct Plan {
  Job job;
  int splits;  // The most blocks that share one cached head.
  bool starts_early;
};

template <class T, int kHead>
class Block {
  using Tiles = AttentionTiles<T, kHead, 4, 2048 / kHead>;
  static constexpr int kStageKeys = Tiles::kStageKeys;

  enum SpareRow { kNewKey = Tiles::kRows, kNewValue, kCosines, kSines, kRows };

 public:
  static constexpr int kThreads = Tiles::kThreads;
  static constexpr int kMostHeads = Tiles::kQueries;
  static constexpr int kSharedBytes = kRows * Tiles::kRowBytes;

  ORTMLX_DEVICE Block(const Plan& plan, const Operands& operands)
      : plan_(plan), job_(plan.job), operands_(operands), cached_head_(blockIdx.x / plan.splits) {}

  ORTMLX_DEVICE void run(Fault& fault, unsigned* counters) {
    if (!plan_.starts_early) await_inputs();
    find_share();
    const bool has_share = split() < parts_;
    if (has_share) {
      copy_stage(0);
      copy_stage(kStageKeys);
      copy_angles(fault);
    }
    if (plan_.starts_early) await_inputs();
    if (has_share) {
      rotate_new_rows();
      attend();
      finish(counters);
    }
    // Of a cache on the host, only the new rows go back.
    for (int which = 0; which < 2; ++which) {
      if (cache(which).echo == nullptr) carry_over<T>(job_, cache(which), operands_.get<int>(Job::kLastRows));
    }
  }

 private:
  static ORTMLX_DEVICE T* row(int index) { return shared_memory<T>() + index * Tiles::kStride; }

  ORTMLX_DEVICE int split() const { return blockIdx.x % plan_.splits; }
  ORTMLX_DEVICE int sequence() const { return cached_head_ / job_.cache_heads; }
  ORTMLX_DEVICE int first_head() const { return cached_head_ % job_.cache_heads * job_.group(); }
  ORTMLX_DEVICE const Cache& cache(int which) const { return *operands_.get<Cache>(Job::kKeyCache + which); }

  ORTMLX_DEVICE void find_share() {
    last_row_ = operands_.get<int>(Job::kLastRows)[sequence()];
    const int first = job_.sight(last_row_).first(0, last_row_ + 1);
    const int seen = last_row_ + 1 - first;
    const int share = max(round_up(ceil_div(seen, plan_.splits), int{kStageKeys}), 2 * kStageKeys);
    parts_ = ceil_div(seen, share);
    first_ = first + split() * share;
    count_ = min(share, last_row_ + 1 - first_);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      pasts_[which] = reinterpret_cast<const T*>(cache(which).past) +
                      (int64_t{cached_head_} * cache(which).past_capacity + first_) * job_.size;
    }
  }

  // Keys are numbered within the share.
  ORTMLX_DEVICE void copy_stage(int key) const {
#pragma unroll
    for (int which = 0; which < 2 && key < count_; ++which) {
      Tiles::template copy_rows<kStageKeys>(Tiles::keys_row(key) + which * kStageKeys,
                                            pasts_[which] + int64_t{key} * job_.size, job_.size,
                                            min(count_, last_row_ - first_) - key, job_.size);
    }
    close_copy_group();
  }

  ORTMLX_DEVICE void copy_angles(Fault& fault) const {
    const int64_t angle = job_.first_angle(last_row_, 0, fault) + threadIdx.x;
    if (threadIdx.x >= job_.pairs) return;
    row(kCosines)[threadIdx.x] = operands_.get<T>(Job::kCosines)[angle];
    row(kSines)[threadIdx.x] = operands_.get<T>(Job::kSines)[angle];
  }

  ORTMLX_DEVICE void rotate_new_rows() const {
    const auto from = [&](int operand, int head) { return job_.new_row<T>(operands_, operand, sequence(), head, 0); };
    const int head = cached_head_ % job_.cache_heads;
    Tiles::template copy_rows<kMostHeads>(0, from(Job::kQueries, first_head()), job_.strides[0][1], job_.group(),
                                          job_.size);
    Tiles::template copy_rows<1>(kNewKey, from(Job::kKeys, head), 0, 1, job_.size);
    Tiles::template copy_rows<1>(kNewValue, from(Job::kValues, head), 0, 1, job_.size);
    close_copy_group();
    await_copy_groups<0>();
    __syncthreads();
    const int pair = threadIdx.x % (kHead / 2);
    for (int i = threadIdx.x / (kHead / 2); i <= job_.group() && pair < job_.pairs; i += kThreads / (kHead / 2)) {
      T* turned = row(i < job_.group() ? i : kNewKey);
      job_.rotate_pair(turned, turned, row(kCosines), row(kSines), pair);
    }
  }

  // Puts the new key and value in the cache, and in their stage as `key`.
  ORTMLX_DEVICE void append(int key) const {
    using Vector = Pack<T, kVector<T>>;
    const int which = threadIdx.x / kWarp;
    const int column = Tiles::lane() * kVector<T>;
    if (which >= 2 || column >= job_.size) return;
    const auto vector = read_pack<Vector>(row(kNewKey + which) + column);
    move_pack<Vector>(row(Tiles::keys_row(key) + which * kStageKeys + key % kStageKeys) + column, &vector);
    const Cache& to = cache(which);
    const int64_t line = to.echo != nullptr ? cached_head_ : int64_t{cached_head_} * to.present_capacity + last_row_;
    move_pack<Vector>(reinterpret_cast<T*>(to.echo != nullptr ? to.echo : to.present) + line * job_.size + column,
                      &vector);
  }

  ORTMLX_DEVICE void add_bias(Tiles::Scores& scores, int first_key) const {
#pragma unroll
    for (int i = 0; i < Tiles::kWarpKeys / 2; ++i) {
      const int head = first_head() + min(Tiles::query_of(i), job_.group() - 1);
      const int key = first_ + min(first_key + Tiles::key_of(i), count_ - 1);
      scores[i] += static_cast<float>(job_.bias_row<T>(operands_, sequence(), head, 0)[key]);
    }
  }

  ORTMLX_DEVICE void attend() {
    for (int key = 0; key < count_; key += kStageKeys) {
      await_copy_groups<1>();
      __syncthreads();
      if (split() == parts_ - 1 && key + kStageKeys >= count_) {
        append(count_ - 1);
        __syncthreads();
      }
      const int remaining = count_ - key - Tiles::key_warp() * Tiles::kWarpKeys;
      const auto adjust = [&](Tiles::Scores& scores) {
#pragma unroll
        for (int i = 0; i < Tiles::kWarpKeys / 2; ++i) {
          scores[i] = Tiles::key_of(i) < remaining ? job_.score(scores[i]) : -INFINITY;
        }
        if (job_.has_bias) add_bias(scores, count_ - remaining);
      };
      if (remaining > 0) tiles_.attend(Tiles::keys_row(key), adjust);
      __syncthreads();
      copy_stage(key + 2 * kStageKeys);
    }
  }

  ORTMLX_DEVICE void finish(unsigned* counters) {
    const int64_t unit = int64_t{cached_head_} * job_.group();
    const auto parts = [&](int head) { return parts_of(job_, operands_, unit + head, plan_.splits); };
    tiles_.finish(job_.group(), job_.size, [&](int head, int column, const Running<8>& running) {
      if (parts_ == 1) write_result<T>(job_, operands_, unit + head, first_head() + head, column, running);
      else parts(head).write(split(), column, running);
    });
    if (parts_ == 1 || !arrives_last(counters + cached_head_, parts_)) return;
    const int column = threadIdx.x % (kHead / 4) * 4;
    for (int head = threadIdx.x / (kHead / 4); head < job_.group() && column < job_.size;
         head += kThreads / (kHead / 4)) {
      write_result<T>(job_, operands_, unit + head, first_head() + head, column, parts(head).merged(parts_, column));
    }
  }

  const Plan& plan_;
  const Job& job_;
  const Operands& operands_;
  int cached_head_;  // Counted through the whole batch.
  int last_row_, parts_;
  int first_, count_;  // The keys of this block.
  const T* pasts_[2];
  Tiles tiles_;
};

template <class B>
__global__ __launch_bounds__(B::kThreads) void attend(const __grid_constant__ Plan plan,
                                                      const __grid_constant__ Operands operands, Fault* fault,
                                                      unsigned* counters) {
  B(plan, operands).run(*fault, counters);
}

// Calls `use` with the type of block for a job.
template <class Use>
auto with_block(const Job& job, Use use) {
  const auto of_type = [&]<class T>(T) {
    return job.size <= 64 ? use(std::type_identity<Block<T, 64>>()) : use(std::type_identity<Block<T, kWidestHead>>());
  };
  return job.type == Type::f16 ? of_type(half{}) : of_type(bfloat16{});
}

}  // namespace

int next_token_splits(const Gpu& gpu, const Job& job) {
  if (!is_half(job.type) || job.queries != 1 || job.added != 1 || job.size > kWidestHead) return 0;
  return with_block(job, [&]<class B>(std::type_identity<B>) {
    if (job.group() > B::kMostHeads) return 0;
    const int blocks = std::min(gpu.multiprocessors, Queue::kCounters);
    return static_cast<int>(std::clamp<int64_t>(blocks / (int64_t{job.batch} * job.cache_heads), 1, 32));
  });
}

Kernel make_next_token_kernel(const Job& job, int splits, bool starts_early) {
  const Plan plan{job, splits, starts_early};
  return with_block(job, [&]<class B>(std::type_identity<B>) -> Kernel {
    const Grid grid{int64_t{job.batch} * job.cache_heads * plan.splits, B::kThreads, B::kSharedBytes};
    return [=](const Operands& operands, const steps::Frame& frame) {
      Queue& queue = Frame::of(frame).queue;
      queue.launch(attend<B>, grid, plan, operands, frame.fault, queue.counters());
    };
  });
}

}  // namespace ortmlx::cuda
