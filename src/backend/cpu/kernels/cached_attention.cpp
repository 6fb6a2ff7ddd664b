// Appends to caches and attends over them. A few queries read the rows in place; many share the tiled kernel.
#include "backend/cpu/kernels/dispatch.h"
#include "core/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/cached_attention.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Job = CacheJob;

constexpr int kRowsFetchedAhead = 8;

template <class T>
HWY_INLINE void store_floats(T* to, const float* from, int length) {
  const hn::Rebind<T, decltype(kFloats)> tag;
  for_each_vector(length, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    if constexpr (std::is_same_v<T, float>) store(tag, load(kFloats, from + i, n), to + i, n);
    else store(tag, hn::DemoteTo(tag, load(kFloats, from + i, n)), to + i, n);
  });
}

// T is the type of the caches.
template <class T>
class Attender {
 public:
  Attender(const Job& job, const Operands& operands, const Frame& frame)
      : job_(job), operands_(operands), frame_(frame), last_rows_(operands.get<int32_t>(Job::kLastRows)) {}

  void run() const {
    const double length = *std::max_element(last_rows_, last_rows_ + job_.batch) + 1.0;
    const Cache& keys = cache(Job::kKeyCache);
    const double rows = job_.queries * (job_.group() + 2.0) + (keys.past == keys.present ? 0 : keys.present_capacity);
    parallel_for(frame_.threads, keys.all_heads(), rows * job_.size / 2, [&](int64_t first, int64_t last) {
      for (int64_t head = first; head < last; ++head) append(head);
    });
    if (job_.suits_tiles()) {
      for (int sequence = 0; sequence < job_.batch; ++sequence) attend_in_tiles(sequence);
      return;
    }
    const int64_t units = int64_t{job_.batch} * job_.queries * job_.heads;
    parallel_for(frame_.threads, units, length * (job_.size / 2.0 + 8), [&](int64_t first, int64_t last) {
      for (int64_t unit = first; unit < last; ++unit) {
        attend(static_cast<int>(unit / job_.heads / job_.queries), static_cast<int>(unit / job_.heads % job_.queries),
               static_cast<int>(unit % job_.heads));
      }
    });
  }

 private:
  const Cache& cache(int operand) const { return *operands_.get<Cache>(operand); }

  const T* rows(int operand, int sequence, int head) const {
    return reinterpret_cast<const T*>(cache(operand).present) +
           (int64_t{sequence} * job_.cache_heads + head) * cache(operand).present_capacity * job_.size;
  }

  void rotate(float* HWY_RESTRICT to, int operand, int sequence, int head, int position) const {
    const auto* from = job_.new_row<float>(operands_, operand, sequence, head, position);
    Fault fault;
    const int64_t angle = job_.first_angle(last_rows_[sequence], position, fault);
    if (fault.check >= 0) report(fault, *frame_.fault);
    const Job job = job_;
    ORTMLX_INDEPENDENT
    for (int pair = 0; pair < job.pairs; ++pair) {
      job.rotate_pair(to, from, operands_.get<float>(Job::kCosines) + angle, operands_.get<float>(Job::kSines) + angle,
                      pair);
    }
    std::copy(from + 2 * job.pairs, from + job.size, to + 2 * job.pairs);
  }

  void append(int64_t index) const {
    const auto sequence = static_cast<int>(index / job_.cache_heads);
    const auto head = static_cast<int>(index % job_.cache_heads);
    T* keys = reinterpret_cast<T*>(cache(Job::kKeyCache).carry_over(index));
    T* values = reinterpret_cast<T*>(cache(Job::kValueCache).carry_over(index));
    float* rotated = thread_scratch(job_.size);
    for (int position = 0; position < job_.added; ++position, keys += job_.size, values += job_.size) {
      rotate(rotated, Job::kKeys, sequence, head, position);
      store_floats(keys, rotated, job_.size);
      store_floats(values, job_.new_row<float>(operands_, Job::kValues, sequence, head, position), job_.size);
    }
    for (int position = 0; position < job_.queries; ++position) {
      for (int own = head * job_.group(); own < (head + 1) * job_.group(); ++own) {
        rotate(operands_.get<float>(Job::kRotated) + job_.row_of(sequence, position, own), Job::kQueries, sequence, own,
               position);
      }
    }
  }

  void attend(int sequence, int query, int head) const {
    const Sight sight = job_.sight(last_rows_[sequence]);
    const int first = sight.first(query, last_rows_[sequence] + 1);
    const int count = sight.last(query, last_rows_[sequence] + 1) - first;
    const int64_t size = job_.size;
    const float* asked = operands_.get<float>(Job::kRotated) + job_.row_of(sequence, query, head);
    const T* keys = rows(Job::kKeyCache, sequence, head / job_.group()) + first * size;
    const T* values = rows(Job::kValueCache, sequence, head / job_.group()) + first * size;
    const float* bias = job_.bias_row<float>(operands_, sequence, head, query);
    float* scores = thread_scratch(count + 1);
    for (int key = 0; key < count; ++key) {
      Floats sum = splat(0);
      for_each_vector(size, [&](int64_t i, int64_t n) ORTMLX_INLINED {
        __builtin_prefetch(keys + (key + kRowsFetchedAhead) * size + i);
        __builtin_prefetch(values + key * size + i, 0, 2);
        sum = hn::MulAdd(load(kFloats, asked + i, n), load_floats(keys + key * size + i, n), sum);
      });
      scores[key] = job_.score(hn::ReduceSum(kFloats, sum)) + (job_.has_bias ? bias[first + key] : 0);
    }
    const float* sinks = operands_.get<float>(Job::kSinks);
    if (sinks != nullptr) scores[count] = sinks[head];
    float total = exponentiate_row(scores, scores, sinks == nullptr ? count : count + 1);
    if (job_.zero_undefined_rows && std::isnan(total)) {
      std::fill_n(scores, count, 0.0F);
      total = 1;
    }
    const Floats gain = splat(1 / total);

    constexpr int kAbreast = 4;
    float* result = operands_.get<float>(Job::kResult) + job_.row_of(sequence, query, head);
    for_each_vector<kAbreast * kLanes>(size, [&](int64_t start, int64_t width) ORTMLX_INLINED {
      Floats sums[kAbreast] = {splat(0), splat(0), splat(0), splat(0)};
      const auto lanes = [&](int v) { return std::max<int64_t>(width - v * kLanes, 0); };
      for (int key = 0; key < count; ++key) {
        HWY_UNROLL(4)
        for (int v = 0; v < kAbreast; ++v) {
          sums[v] =
              hn::MulAdd(splat(scores[key]), load_floats(values + key * size + start + v * kLanes, lanes(v)), sums[v]);
        }
      }
      HWY_UNROLL(4)
      for (int v = 0; v < kAbreast; ++v) store(kFloats, sums[v] * gain, result + start + v * kLanes, lanes(v));
    });
  }

  void attend_in_tiles(int sequence) const {
    const int count = last_rows_[sequence] + 1;
    const int64_t length = int64_t{count} * job_.size;
    const Bytes dense = allocate_bytes(2 * job_.cache_heads * length * sizeof(float));
    Operands operands{};
    for (const int operand : {Job::kResult, Job::kRotated}) {
      operands.at[operand] = operands_.get<float>(operand) + job_.row_of(sequence, 0, 0);
    }
    float* to = reinterpret_cast<float*>(dense.get());
    for (const int operand : {Job::kKeyCache, Job::kValueCache}) {
      operands.at[operand] = to;
      for (int head = 0; head < job_.cache_heads; ++head, to += length) {
        const T* from = rows(operand, sequence, head);
        for_each_vector(
            length, [&](int64_t i, int64_t n) ORTMLX_INLINED { store(kFloats, load_floats(from + i, n), to + i, n); });
      }
    }
    AttentionJob job = job_.attention(1, length);
    job.keys = count;
    job.sight = job_.sight(last_rows_[sequence]);
    make_kernel(job)(operands, frame_);
  }

  const Job& job_;
  const Operands& operands_;
  const Frame& frame_;
  const int32_t* last_rows_;
};

void attend_over_caches(const Job& job, const Operands& operands, const Frame& frame) {
  if (job.cache_type == Type::f16) Attender<hwy::float16_t>(job, operands, frame).run();
  else if (job.cache_type == Type::bf16) Attender<hwy::bfloat16_t>(job, operands, frame).run();
  else Attender<float>(job, operands, frame).run();
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::CacheJob& job) { return bind_job(ORTMLX_DISPATCH(attend_over_caches), job); }

}  // namespace ortmlx::cpu
#endif
