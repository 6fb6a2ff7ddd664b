// Scatters and running totals.
// with_domain is also instantiated with host functions, which the device never calls.
#pragma nv_diag_suppress 20011, 20014

#include <cub/block/block_scan.cuh>

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
ORTMLX_DEVICE T combined(Opcode opcode, T a, T b) {
  with_combiner<T>(opcode, [&](auto combine) { a = combine(a, b); });
  return a;
}

// Where step `k` of one line lies.
ORTMLX_DEVICE int64_t place(const ScanJob& job, int64_t line, int64_t k) {
  const int64_t block = quotient(line, job.width);
  return (block * job.length + (job.backwards ? job.length - 1 - k : k)) * job.width + line - block * job.width;
}

template <class T>
__global__ void scan_by_threads(const __grid_constant__ ScanJob job, const __grid_constant__ Operands operands) {
  await_inputs();
  for (int64_t line = first_item(); line < job.blocks * job.width; line += item_stride()) {
    T running = job.identity<T>();
    for (int64_t k = 0, at = place(job, line, 0); k < job.length; ++k, at += job.backwards ? -job.width : job.width) {
      const T next = combined(job.combine, running, operands.get<T>(1)[at]);
      operands.get<T>(0)[at] = job.inclusive ? next : running;
      running = next;
    }
  }
}

template <class T>
__global__ void scan_by_blocks(const __grid_constant__ ScanJob job, const __grid_constant__ Operands operands) {
  constexpr int kEach = 4;
  using Scan = cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  const auto combine = [&](T a, T b) { return combined(job.combine, a, b); };
  await_inputs();
  T running = job.identity<T>();
  for (int64_t start = 0; start < job.length; start += kThreads * kEach) {
    const int64_t first = start + threadIdx.x * kEach;
    T values[kEach];
    for (int i = 0; i < kEach; ++i) {
      values[i] = first + i < job.length ? operands.get<T>(1)[place(job, blockIdx.x, first + i)] : job.identity<T>();
    }
    T before[kEach];
    T total;
    Scan(*shared_memory<typename Scan::TempStorage>()).ExclusiveScan(values, before, running, combine, total);
    for (int i = 0; i < kEach && first + i < job.length; ++i) {
      operands.get<T>(0)[place(job, blockIdx.x, first + i)] = job.inclusive ? combine(before[i], values[i]) : before[i];
    }
    running = combine(running, total);
    __syncthreads();
  }
}

template <class T, bool kCombines>
__global__ void scatter(const __grid_constant__ ScatterJob job, const __grid_constant__ Operands operands) {
  await_inputs();
  for (int64_t item = first_item(); item < job.places.loop.count; item += item_stride()) {
    const auto at = job.places.loop.at(item);
    const T update = operands.get<T>(0)[at.of[0]];
    T* result = operands.get<T>(1) + job.places.chosen(operands, at);
    if constexpr (kCombines) {
      using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
      Bits* word = reinterpret_cast<Bits*>(result);
      Bits seen = *word;
      Bits expected;
      do {
        expected = seen;
        const T value = combined(job.combine, read_pack<T>(&expected), update);
        seen = atomicCAS(word, expected, read_pack<Bits>(&value));
      } while (seen != expected);
    } else {
      *result = update;
    }
  }
}

}  // namespace

Kernel make_kernel(const ScanJob& job) {
  constexpr int kSharedBytes = 1024;
  const int64_t lines = job.blocks * job.width;
  return with_domain(job.type, [&]<class T>(T) {
    static_assert(sizeof(typename cub::BlockScan<T, kThreads, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage) <=
                  kSharedBytes);
    return job.length <= 2 * kWarp || (job.width >= kWarp && lines >= 4096)
               ? bind_job(scan_by_threads<T>, Grid::covering(lines, kThreads), job)
               : bind_job(scan_by_blocks<T>, {lines, kThreads, kSharedBytes}, job);
  });
}

Kernel make_kernel(const ScatterJob& job, bool in_order) {
  const int size = job.places.element_size;
  const auto kernel = job.combine != Opcode::load ? with_domain(job.type, []<class T>(T) { return &scatter<T, true>; })
                      : size == 1                 ? scatter<uint8_t, false>
                      : size == 2                 ? scatter<uint16_t, false>
                      : size == 4                 ? scatter<uint32_t, false>
                                                  : scatter<uint64_t, false>;
  return bind_job(kernel, in_order ? Grid{1, 1} : Grid::covering(job.places.loop.count, kThreads), job);
}

}  // namespace ortmlx::cuda
