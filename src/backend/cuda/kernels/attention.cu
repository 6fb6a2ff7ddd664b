// Half-precision attention that keeps its scores in registers, with a running softmax over the keys.
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {
namespace {

using Job = AttentionJob;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpQueries = 16;

// Heads are padded with zeros to kHead. Either the warps take different queries, or, where that would leave
// most of the GPU idle, they take the same queries and `kKeyWarps` different shares of the keys.
template <class T, int kHead, int kKeyWarps, bool kIsCached = false>
class Block {
 public:
  static constexpr int kQueries = kWarpQueries * kWarps / kKeyWarps;
  static constexpr int kWarpKeys = kKeyWarps == 1 ? 64 : 32;
  static constexpr int kStageKeys = kWarpKeys * kKeyWarps;
  static constexpr int kStride = kHead + 8;
  static constexpr int kSharedBytes = (kQueries + 4 * kStageKeys) * kStride * sizeof(T);

  ORTMLX_DEVICE Block(const Job& job, const Operands& operands) : job_(job), operands_(operands) {
    const int blocks_per_head = ceil_div(job.queries, kQueries);
    at_ = job.heads.at(blockIdx.x / blocks_per_head);
    first_query_ = blockIdx.x % blocks_per_head * kQueries;
  }

  ORTMLX_DEVICE void run() {
    await_inputs();
    if constexpr (kIsCached) find_caches();
    copy_rows<kQueries>(0, Job::kQueries, first_query_, job_.queries, job_.depth);
    copy_stage(begin());
    for (int first_key = begin(); first_key < end(); first_key += kStageKeys) {
      copy_stage(first_key + kStageKeys);
      const int own_key = first_key + key_warp() * kWarpKeys;
      Pack<T, 2> mask[kWarpKeys / 4];
      if constexpr (!kIsCached) load_mask(mask, own_key);
      await_copy_groups<1>();
      __syncthreads();
      if (own_key < end()) attend(mask, own_key, keys_row(first_key) + key_warp() * kWarpKeys);
      __syncthreads();
    }
    finish();
  }

 private:
  static ORTMLX_DEVICE int lane() { return threadIdx.x % kWarp; }
  static ORTMLX_DEVICE int key_warp() { return threadIdx.x / kWarp % kKeyWarps; }
  static ORTMLX_DEVICE int warp_query() { return threadIdx.x / kWarp / kKeyWarps * kWarpQueries; }

  // Shared memory holds the queries, then two stages of keys followed by their values.
  static ORTMLX_DEVICE int keys_row(int first_key) { return kQueries + first_key / kStageKeys % 2 * 2 * kStageKeys; }
  static ORTMLX_DEVICE uint32_t address(int row, int column) {
    return shared_address(shared_memory<T>()) + (row * kStride + column) * sizeof(T);
  }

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

  ORTMLX_DEVICE bool sees(int upper, int key) const {
    const int query = first_query_ + warp_query() + lane() / 4 + 8 * upper;
    return key >= sight_.first(query, cached_count_) && key < sight_.last(query, cached_count_);
  }

  ORTMLX_DEVICE T* row_of(Job::Operand operand, int index) const {
    if (kIsCached && (operand == Job::kKeys || operand == Job::kValues)) {
      return (operand == Job::kKeys ? cached_keys_ : cached_values_) + index * job_.row_strides[operand];
    }
    return operands_.get<T>(operand) + at_.of[operand] + index * job_.row_strides[operand];
  }

  template <int kCount>
  ORTMLX_DEVICE void copy_rows(int to, Job::Operand operand, int first, int end, int length) const {
    constexpr int kVectors = kHead / kVector<T>;
    const int column = threadIdx.x % kVectors * kVector<T>;
#pragma unroll
    for (int pass = 0; pass < kCount; pass += kThreads / kVectors) {
      const int row = pass + threadIdx.x / kVectors;
      const int bytes = first + row < end && column < length ? kVectorBytes : 0;
      if (row < kCount) copy_async(address(to + row, column), row_of(operand, first + row) + column, bytes);
    }
  }

  ORTMLX_DEVICE void copy_stage(int first_key) const {
    if (first_key < end()) {
      copy_rows<kStageKeys>(keys_row(first_key), Job::kKeys, first_key, end(), job_.depth);
      copy_rows<kStageKeys>(keys_row(first_key) + kStageKeys, Job::kValues, first_key, end(), job_.width);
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
      const int query = min(first_query_ + warp_query() + lane() / 4 + 8 * upper, job_.queries - 1);
      const int key = own_key + lane() % 4 * 2;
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

  // While every score so far is minus infinity, their weights must be 0 and not NaN.
  static ORTMLX_DEVICE float finite_or_zero(float peak) { return peak == -INFINITY ? 0 : peak; }

  static ORTMLX_DEVICE float exponential(float x) { return power_of_two(x * 1.44269504F); }

  ORTMLX_DEVICE void attend(const Pack<T, 2> (&mask)[kWarpKeys / 4], int own_key, int row) {
    float scores[kWarpKeys / 2] = {};
#pragma unroll
    for (int column = 0; column < kHead; column += 16) {
      const Fragments queries = load_fragments(address(warp_query() + lane() % 16, column + lane() / 16 * 8));
#pragma unroll
      for (int key = 0; key < kWarpKeys; key += 16) {
        const Fragments keys =
            load_fragments(address(row + key + lane() / 16 * 8 + lane() % 8, column + lane() / 8 % 2 * 8));
        warp_multiply<T>(scores + key / 2, queries, keys.at[0], keys.at[1]);
        warp_multiply<T>(scores + key / 2 + 4, queries, keys.at[2], keys.at[3]);
      }
    }

    float peaks[2] = {peaks_[0], peaks_[1]};
    const int remaining = job_.keys - own_key - lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      const float score = scores[i] * job_.scale + (kIsCached ? 0 : static_cast<float>(mask[i / 2].at[i % 2]));
      const int key = i / 4 * 8 + i % 2;
      scores[i] = kIsCached || key < remaining ? score : -INFINITY;
    }
    // Most keys are seen by all of a warp's queries.
    const int query = first_query_ + warp_query();
    if (kIsCached && (own_key + kWarpKeys > sight_.last(query, cached_count_) ||
                      own_key < sight_.first(query + kWarpQueries - 1, cached_count_))) {
#pragma unroll
      for (int i = 0; i < kWarpKeys / 2; ++i) {
        if (!sees(i / 2 % 2, own_key + lane() % 4 * 2 + i / 4 * 8 + i % 2)) scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], scores[i]);
    }
    float shifts[2];
    float fades[2];
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      for (int step = 1; step < 4; step *= 2) {
        peaks[upper] = fmaxf(peaks[upper], __shfl_xor_sync(kWholeWarp, peaks[upper], step));
      }
      shifts[upper] = finite_or_zero(peaks[upper]);
      fades[upper] = exponential(peaks_[upper] - shifts[upper]);
      peaks_[upper] = peaks[upper];
      totals_[upper] *= fades[upper];
    }
#pragma unroll
    for (int i = 0; i < kHead / 2; ++i) sums_[i] *= fades[i / 2 % 2];

#pragma unroll
    for (int key = 0; key < kWarpKeys; key += 16) {
      Pack<float, 8> weights;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weights.at[i] = exponential(scores[key / 2 + i] - shifts[i / 2 % 2]);
        totals_[i / 2 % 2] += weights.at[i];
      }
      const auto rounded = converted<T>(weights);
      const auto left = read_pack<Fragments>(&rounded);
#pragma unroll
      for (int column = 0; column < kHead; column += 16) {
        const Fragments values =
            load_transposed_fragments(address(row + kStageKeys + key + lane() % 16, column + lane() / 16 * 8));
        warp_multiply<T>(sums_ + column / 2, left, values.at[0], values.at[1]);
        warp_multiply<T>(sums_ + column / 2 + 4, left, values.at[2], values.at[3]);
      }
    }
  }

  // Each warp leaves rows of sums followed by their peak and total, which the block then merges.
  ORTMLX_DEVICE void finish() {
    float* parts = shared_memory<float>();
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      float* row = parts + (key_warp() * kQueries + warp_query() + lane() / 4 + 8 * upper) * kStride;
#pragma unroll
      for (int i = 2 * upper; i < kHead / 2; i += 4) {
        *reinterpret_cast<float2*>(row + i / 4 * 8 + lane() % 4 * 2) = {sums_[i], sums_[i + 1]};
      }
      for (int step = 1; step < 4; step *= 2) totals_[upper] += __shfl_xor_sync(kWholeWarp, totals_[upper], step);
      if (lane() % 4 == 0) *reinterpret_cast<float2*>(row + kHead) = {peaks_[upper], totals_[upper]};
    }
    __syncthreads();

    for (int item = threadIdx.x; item < kQueries * kHead / 8; item += kThreads) {
      const int query = item / (kHead / 8);
      const int column = item % (kHead / 8) * 8;
      if (first_query_ + query >= job_.queries || column >= job_.width) continue;
      const auto part = [&](int warp) { return parts + (warp * kQueries + query) * kStride; };
      float peak = -INFINITY;
#pragma unroll
      for (int warp = 0; warp < kKeyWarps; ++warp) peak = fmaxf(peak, part(warp)[kHead]);
      Pack<float, 8> y{};
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kKeyWarps; ++warp) {
        const float fade = exponential(part(warp)[kHead] - finite_or_zero(peak));
        const auto sums = read_pack<Pack<float, 8>>(part(warp) + column);
        total += fade * part(warp)[kHead + 1];
#pragma unroll
        for (int i = 0; i < 8; ++i) y.at[i] += fade * sums.at[i];
      }
      const float gain = 1 / total;
#pragma unroll
      for (float& value : y.at) value = job_.zero_undefined_rows && !(total > 0) ? 0 : value * gain;
      store(row_of(Job::kResult, first_query_ + query) + column, converted<T>(y), 8);
    }
  }

  const Job& job_;
  const Operands& operands_;
  Offsets<Job::kOperands> at_;
  int first_query_;
  T *cached_keys_, *cached_values_;
  int cached_count_;
  Sight sight_;
  float sums_[kHead / 2] = {};
  float peaks_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};
};

template <class B>
__global__ __launch_bounds__(kThreads) void attend(const __grid_constant__ Job job,
                                                   const __grid_constant__ Operands operands) {
  B(job, operands).run();
}

template <class B>
Grid grid_of(const Job& job) {
  return {job.heads.count * ceil_div(job.queries, B::kQueries), kThreads, B::kSharedBytes};
}

template <class T, int kHead>
Kernel for_head(const Gpu& gpu, const Job& job) {
  using ByQueries = Block<T, kHead, 1>;
  using ByKeys = Block<T, kHead, kWarps>;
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
