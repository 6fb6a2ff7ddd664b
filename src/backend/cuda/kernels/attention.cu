// Half-precision attention for many queries.
#include "backend/cuda/kernels/attention_tiles.cuh"

namespace ortmlx::cuda {
namespace {

using Job = AttentionJob;

template <class T, int kHead, int kKeyWarps, bool kIsCached = false>
class Block {
  using Tiles = AttentionTiles<T, kHead, kKeyWarps>;
  static constexpr int kWarpKeys = Tiles::kWarpKeys;
  static constexpr int kStageKeys = Tiles::kStageKeys;

 public:
  static constexpr int kThreads = Tiles::kThreads;
  static constexpr int kQueries = Tiles::kQueries;
  static constexpr int kSharedBytes = Tiles::kRows * Tiles::kRowBytes;

  ORTMLX_DEVICE Block(const Job& job, const Operands& operands) : job_(job), operands_(operands) {
    const int blocks_per_head = ceil_div(job.queries, kQueries);
    const auto heads = static_cast<unsigned>(job.heads.count);
    at_ = job.heads.at(kIsCached ? blockIdx.x % heads : blockIdx.x / blocks_per_head);
    // Later queries see more of a cache, so they start first.
    first_query_ = (kIsCached ? blocks_per_head - 1 - blockIdx.x / heads : blockIdx.x % blocks_per_head) * kQueries;
  }

  ORTMLX_DEVICE void run() {
    await_inputs();
    if constexpr (kIsCached) find_caches();
    copy_rows<kQueries>(0, Job::kQueries, first_query_, job_.queries, job_.depth);
    copy_stage(begin());
    for (int first_key = begin(); first_key < end(); first_key += kStageKeys) {
      copy_stage(first_key + kStageKeys);
      const int own_key = first_key + Tiles::key_warp() * kWarpKeys;
      Pack<T, 2> mask[kWarpKeys / 4];
      if constexpr (!kIsCached) load_mask(mask, own_key);
      await_copy_groups<1>();
      __syncthreads();
      if (own_key < end())
        tiles_.attend(Tiles::keys_row(first_key), [&](auto& scores) { adjust(scores, mask, own_key); });
      __syncthreads();
    }
    tiles_.finish(job_.queries - first_query_, job_.width, [&](int query, int column, const Running<8>& running) {
      store(row_of(Job::kResult, first_query_ + query) + column, running.result<T>(job_.zero_undefined_rows), 8);
    });
  }

 private:
  ORTMLX_DEVICE void find_caches() {
    const int last_row = operands_.get<int>(CacheJob::kLastRows)[at_.of[Job::kMask]];
    const auto head = [&](int operand) {
      const Cache& cache = *operands_.get<Cache>(operand);
      return reinterpret_cast<T*>(cache.present) + at_.of[operand] * cache.present_capacity * job_.depth;
    };
    cached_keys_ = head(Job::kKeys);
    cached_values_ = head(Job::kValues);
    sight_ = {job_.sight.past < 0 ? -1 : rows_before(last_row, job_.queries), job_.sight.window};
    cached_count_ = last_row + 1;
  }

  // The keys that some query of the block sees.
  ORTMLX_DEVICE int begin() const {
    return kIsCached ? sight_.first(first_query_, cached_count_) / kStageKeys * kStageKeys : 0;
  }
  ORTMLX_DEVICE int end() const {
    return kIsCached ? sight_.last(first_query_ + kQueries - 1, cached_count_) : job_.keys;
  }

  ORTMLX_DEVICE T* row_of(Job::Operand operand, int index) const {
    if (kIsCached && (operand == Job::kKeys || operand == Job::kValues)) {
      return (operand == Job::kKeys ? cached_keys_ : cached_values_) + index * job_.row_strides[operand];
    }
    return operands_.get<T>(operand) + at_.of[operand] + index * job_.row_strides[operand];
  }

  template <int kCount>
  ORTMLX_DEVICE void copy_rows(int to, Job::Operand operand, int first, int end, int length) const {
    Tiles::template copy_rows<kCount>(to, row_of(operand, first), job_.row_strides[operand], end - first, length);
  }

  ORTMLX_DEVICE void copy_stage(int first_key) const {
    if (first_key < end()) {
      copy_rows<kStageKeys>(Tiles::keys_row(first_key), Job::kKeys, first_key, end(), job_.depth);
      copy_rows<kStageKeys>(Tiles::keys_row(first_key) + kStageKeys, Job::kValues, first_key, end(), job_.width);
    }
    close_copy_group();
  }

  // In the order of the scores: pair i belongs to the lower or upper query by i % 2.
  ORTMLX_DEVICE void load_mask(Pack<T, 2> (&mask)[kWarpKeys / 4], int own_key) const {
#pragma unroll
    for (auto& pair : mask) pair = {};
    if (operands_.at[Job::kMask] == nullptr) return;
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const int query = min(first_query_ + Tiles::warp_query() + Tiles::query_of(2 * upper), job_.queries - 1);
      const int key = own_key + Tiles::key_of(0);
      const T* from = row_of(Job::kMask, query) + key;
      if (own_key + kWarpKeys <= job_.keys && is_aligned<Pack<T, 2>>(from)) {
#pragma unroll
        for (int i = 0; i < kWarpKeys / 8; ++i) mask[2 * i + upper] = read_pack<Pack<T, 2>>(from + 8 * i);
      } else {
#pragma unroll
        for (int i = 0; i < kWarpKeys / 4; ++i) {
          const int offset = i / 2 * 8 + i % 2;
          if (key + offset < job_.keys) mask[i / 2 * 2 + upper].at[i % 2] = from[offset];
        }
      }
    }
  }

  ORTMLX_DEVICE void adjust(Tiles::Scores& scores, const Pack<T, 2> (&mask)[kWarpKeys / 4], int own_key) const {
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      const float score = scores[i] * job_.scale + (kIsCached ? 0 : static_cast<float>(mask[i / 2].at[i % 2]));
      scores[i] = kIsCached || Tiles::key_of(i) < job_.keys - own_key ? score : -INFINITY;
    }
    // Most keys are seen by all of a warp's queries.
    const int own_query = first_query_ + Tiles::warp_query();
    if (kIsCached && (own_key + kWarpKeys > sight_.last(own_query, cached_count_) ||
                      own_key < sight_.first(own_query + Tiles::kWarpQueries - 1, cached_count_))) {
#pragma unroll
      for (int i = 0; i < kWarpKeys / 2; ++i) {
        const int query = own_query + Tiles::query_of(i);
        const int key = own_key + Tiles::key_of(i);
        if (key < sight_.first(query, cached_count_) || key >= sight_.last(query, cached_count_)) scores[i] = -INFINITY;
      }
    }
  }

  const Job& job_;
  const Operands& operands_;
  Offsets<Job::kOperands> at_;
  int first_query_;
  T *cached_keys_, *cached_values_;
  int cached_count_;
  Sight sight_;
  Tiles tiles_;
};

template <class B>
__global__ __launch_bounds__(B::kThreads) void attend(const __grid_constant__ Job job,
                                                      const __grid_constant__ Operands operands) {
  B(job, operands).run();
}

template <class B>
Grid grid_of(const Job& job) {
  return {job.heads.count * ceil_div(job.queries, B::kQueries), B::kThreads, B::kSharedBytes};
}

template <class T, int kHead>
Kernel for_head(const Gpu& gpu, const Job& job) {
  using ByQueries = Block<T, kHead, 1>;
  using ByKeys = Block<T, kHead, 4>;  // For so few queries that most of the GPU would be idle.
  if (2 * grid_of<ByQueries>(job).blocks <= gpu.multiprocessors && ByKeys::kSharedBytes <= gpu.shared_bytes) {
    return bind_job(attend<ByKeys>, grid_of<ByKeys>(job), job);
  }
  return bind_job(attend<ByQueries>, grid_of<ByQueries>(job), job);
}

template <class T>
Kernel for_type(const Gpu& gpu, const Job& job) {
  const int head = std::max(job.depth, job.width);
  if (head <= 32) return for_head<T, 32>(gpu, job);
  return head <= 64 ? for_head<T, 64>(gpu, job) : for_head<T, kWidestHead>(gpu, job);
}

}  // namespace

Kernel make_cached_kernel(const Job& job) {
  const auto bound = [&]<class T>(T) {
    using Narrow = Block<T, 64, 1, true>;
    using Wide = Block<T, kWidestHead, 1, true>;
    return job.depth <= 64 ? bind_job(attend<Narrow>, grid_of<Narrow>(job), job)
                           : bind_job(attend<Wide>, grid_of<Wide>(job), job);
  };
  return job.type == Type::f16 ? bound(half{}) : bound(bfloat16{});
}

Kernel make_kernel(const Gpu& gpu, const Job& job) {
  return job.type == Type::f16 ? for_type<half>(gpu, job) : for_type<bfloat16>(gpu, job);
}

}  // namespace ortmlx::cuda
