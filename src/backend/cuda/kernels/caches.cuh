// What the kernels that attend over caches share.
#pragma once

#include "backend/cuda/kernels/running_softmax.cuh"

namespace ortmlx::cuda {

// Copies everything but the new rows from the past to the present, on the whole grid.
template <class T>
ORTMLX_DEVICE void carry_over(const CacheJob& job, Cache cache, const int* last_rows) {
  if (cache.past == cache.present) return;
  constexpr int kAtOnce = 4;
  const int vectors = job.size / kVector<T>;
  const int64_t per_head = ceil_div<int64_t>(int64_t{cache.present_capacity} * vectors, kAtOnce);
  for (int64_t item = first_item(); item < int64_t{job.batch} * job.cache_heads * per_head; item += item_stride()) {
    const int64_t head = quotient(item, per_head);
    const int64_t first = item - head * per_head;
    const int64_t kept = int64_t{rows_before(last_rows[quotient(head, job.cache_heads)], job.added)} * vectors;
    const uint4* from = reinterpret_cast<const uint4*>(cache.past) + head * cache.past_capacity * vectors;
    uint4* to = reinterpret_cast<uint4*>(cache.present) + head * cache.present_capacity * vectors;
    uint4 held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) held[i] = first + i * per_head < kept ? from[first + i * per_head] : uint4{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t at = first + i * per_head;
      const bool is_new = at >= kept && at < kept + int64_t{job.added} * vectors;
      if (!is_new && at < int64_t{cache.present_capacity} * vectors) to[at] = held[i];
    }
  }
}

// `unit` numbers a head of a query, as the rows of the result do.
ORTMLX_DEVICE Parts parts_of(const CacheJob& job, const Operands& operands, int64_t unit, int splits) {
  return {operands.get<float>(CacheJob::kScratch) + unit * splits * floats_in_part(job.size), job.size};
}

template <class T, int kCount>
ORTMLX_DEVICE void write_result(const CacheJob& job, const Operands& operands, int64_t unit, int head, int column,
                                Running<kCount> running) {
  if (const T* sinks = operands.get<T>(CacheJob::kSinks)) running.merge({{}, static_cast<float>(sinks[head]), 1});
  const auto result = running.template result<T>(job.zero_undefined_rows);
  move_pack<Pack<T, kCount>>(operands.get<T>(CacheJob::kResult) + unit * job.size + column, &result);
}

}  // namespace ortmlx::cuda
