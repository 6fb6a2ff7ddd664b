// What the kernels that attend over caches share.
#pragma once

#include "backend/cuda/kernels/running_softmax.cuh"

namespace ortmlx::cuda {

// Copies everything but the new rows from the past to the present, on the whole grid.
template <class T>
ORTMLX_DEVICE void carry_over(const CacheJob& job, const Cache& cache, const int* last_rows) {
  if (cache.past == cache.present) return;
  const int vectors = ceil_div(job.size, kVector<T>);
  const int64_t items = int64_t{job.batch} * job.cache_heads * cache.present_capacity * vectors;
  for (int64_t item = first_item(); item < items; item += item_stride()) {
    const int64_t line = quotient(item, vectors);
    const int64_t head = quotient(line, cache.present_capacity);
    const int row = line - head * cache.present_capacity;
    const int column = (item - line * vectors) * kVector<T>;
    const int kept = rows_before(last_rows[quotient(head, job.cache_heads)], job.added);
    if (row >= kept && row < kept + job.added) continue;
    const T* from = reinterpret_cast<const T*>(cache.past) + (head * cache.past_capacity + row) * job.size + column;
    store(reinterpret_cast<T*>(cache.present) + line * job.size + column,
          load<kVector<T>>(from, row < kept ? job.size - column : 0), job.size - column);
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
  const auto result = running.template result<T>();
  move_pack<Pack<T, kCount>>(operands.get<T>(CacheJob::kResult) + unit * job.size + column, &result);
}

}  // namespace ortmlx::cuda
