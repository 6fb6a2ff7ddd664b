// Gathers and plain copies, in the widest units that their layouts allow.
#include <optional>

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void gather(const __grid_constant__ GatherJob job, const __grid_constant__ Operands operands) {
  auto at = job.loop.at(first_item());
  await_inputs();
  for (int64_t item = first_item(); item < job.loop.count; at = job.loop.at(item += item_stride())) {
    operands.get<T>(0)[at.of[0]] = operands.get<T>(1)[job.chosen(operands, at)];
  }
}

// The same gather with whole vectors for elements, if it moves rows that are made of them.
std::optional<GatherJob> in_vectors(GatherJob job) {
  const int length = kVectorBytes / job.element_size;
  auto& loop = job.loop;
  bool fits = loop.inner_stride(0) == 1 && loop.inner_stride(1) == 1;
  const auto divide = [&](int64_t& value) {
    fits &= value % length == 0;
    value /= length;
  };
  divide(loop.shape[loop.rank - 1]);
  divide(loop.count);
  for (int axis = 0; axis + 1 < loop.rank; ++axis) {
    divide(loop.strides[0][axis]);
    divide(loop.strides[1][axis]);
  }
  for (int k = 0; k < job.index_count; ++k) {
    fits &= loop.inner_stride(k + 2) == 0;
    divide(job.axis_strides[k]);
  }
  return fits ? std::optional(job) : std::nullopt;
}

bool are_aligned(const void* a, const void* b) {
  return (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % kVectorBytes == 0;
}

template <class T>
__global__ void copy(T* to, const T* from, int64_t count) {
  await_inputs();
  for (int64_t item = first_item(); item < count; item += item_stride()) to[item] = from[item];
}

template <class T>
void copy_as(Queue& queue, void* to, const void* from, size_t size) {
  const auto count = static_cast<int64_t>(size / sizeof(T));
  queue.launch(copy<T>, Grid::covering(count, kThreads), static_cast<T*>(to), static_cast<const T*>(from), count);
}

}  // namespace

Kernel make_kernel(const GatherJob& job) {
  const auto by_elements = job.element_size == 1   ? gather<uint8_t>
                           : job.element_size == 2 ? gather<uint16_t>
                           : job.element_size == 4 ? gather<uint32_t>
                                                   : gather<uint64_t>;
  return [=, wide = in_vectors(job)](const Operands& operands, const steps::Frame& frame) {
    const bool is_wide = wide && are_aligned(operands.at[0], operands.at[1]);
    const GatherJob& chosen = is_wide ? *wide : job;
    Frame::of(frame).queue.launch(is_wide ? gather<uint4> : by_elements, Grid::covering(chosen.loop.count, kThreads),
                                  chosen, operands);
  };
}

void copy_bytes(Queue& queue, void* to, const void* from, size_t size) {
  const size_t wide = are_aligned(to, from) ? size / kVectorBytes * kVectorBytes : 0;
  if (wide > 0) copy_as<uint4>(queue, to, from, wide);
  if (wide < size) {
    copy_as<uint8_t>(queue, static_cast<std::byte*>(to) + wide, static_cast<const std::byte*>(from) + wide,
                     size - wide);
  }
}

bool has_kernels() {
  cudaFuncAttributes attributes{};
  const bool found = cudaFuncGetAttributes(&attributes, copy<uint4>) == cudaSuccess;
  cudaGetLastError();
  return found;
}

}  // namespace ortmlx::cuda
