// Copies and gathers, plain and weighted, in the widest units that their layouts allow.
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

template <class T>
__global__ void blend(const __grid_constant__ BlendJob job, const __grid_constant__ Operands operands) {
  const int vectors = ceil_div(job.width, 4);
  await_inputs();
  for (int64_t item = first_item(); item < job.results * vectors; item += item_stride()) {
    const int64_t result = quotient(item, vectors);
    const int column = (item - result * vectors) * 4;
    Pack<float, 4> sums{};
#pragma unroll 4
    for (int tap = 0; tap < job.taps; ++tap) {
      const int64_t index = operands.get<int>(2)[tap * job.results + result];
      const float weight = operands.get<float>(3)[tap * job.results + result];
      if (index < 0) continue;
      const auto x = converted<float>(load<4>(operands.get<T>(1) + index * job.width + column, job.width - column));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[i] += weight * x.at[i];
    }
    store(operands.get<float>(0) + result * job.width + column, sums, job.width - column);
  }
}

ORTMLX_ANYWHERE bool are_aligned(const void* a, const void* b) {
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

__global__ void transfer(const Transfer* list) {
  const auto [to, from, size] = list[blockIdx.x];
  await_inputs();
  const size_t vectors = are_aligned(to, from) ? size / kVectorBytes : 0;
  if (threadIdx.x < vectors) static_cast<uint4*>(to)[threadIdx.x] = static_cast<const uint4*>(from)[threadIdx.x];
  for (size_t i = vectors * kVectorBytes + threadIdx.x; i < size; i += blockDim.x) {
    static_cast<uint8_t*>(to)[i] = static_cast<const uint8_t*>(from)[i];
  }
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

Kernel make_kernel(const BlendJob& job) {
  const Grid grid = Grid::covering(job.results * ceil_div(job.width, 4), kThreads);
  return with_float_type(job.type, [&]<class T>(T) { return bind_job(blend<T>, grid, job); });
}

void copy_bytes(Queue& queue, void* to, const void* from, size_t size) {
  const size_t wide = are_aligned(to, from) ? size / kVectorBytes * kVectorBytes : 0;
  if (wide > 0) copy_as<uint4>(queue, to, from, wide);
  if (wide < size) {
    copy_as<uint8_t>(queue, static_cast<std::byte*>(to) + wide, static_cast<const std::byte*>(from) + wide,
                     size - wide);
  }
}

void copy_listed(Queue& queue, const Transfer* list, size_t count) {
  if (count > 0) queue.launch(transfer, {static_cast<int64_t>(count), Transfer::kMostBytes / kVectorBytes}, list);
}

bool has_kernels() {
  cudaFuncAttributes attributes{};
  const bool found = cudaFuncGetAttributes(&attributes, copy<uint4>) == cudaSuccess;
  cudaGetLastError();
  return found;
}

}  // namespace ortmlx::cuda
