// Softmax and the norms. A team of threads shares a row, with one vector each unless the row is very long.
#include <bit>

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

// A team is part of a warp, or else the whole block. Each use in a kernel needs a `slot` of its own.
template <class Combine>
ORTMLX_DEVICE float across_team(float value, int team, int slot, Combine combine) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    if (step < team) value = combine(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  if (team <= kWarp) return value;
  float* partial = shared_memory<float>() + slot * kWarp;
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < team / kWarp; ++warp) value = combine(value, partial[warp]);
  return value;
}

struct Plan {
  RowJob job;
  int team;
};

template <class T, bool kIsSoftmax>
__global__ __launch_bounds__(1024) void normalise(const __grid_constant__ Plan plan,
                                                  const __grid_constant__ Operands operands) {
  constexpr int kLength = kVector<T>;
  using Floats = Pack<float, kLength>;
  const RowJob& job = plan.job;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / plan.team) + threadIdx.x / plan.team;
  const int length = row < job.rows.count ? job.length : 0;
  const int first = threadIdx.x % plan.team * kLength;
  const int64_t stride = plan.team * kLength;
  const auto at = job.rows.at(row);
  const T* data = operands.get<T>(1) + at.of[1];
  const T* scale = operands.get<T>(2);
  const T* bias = operands.get<T>(3);
  if (!kIsSoftmax && row == 0 && first < length) {
    if (scale != nullptr) prefetch(scale + first);
    if (bias != nullptr) prefetch(bias + first);
  }
  await_inputs();

  const auto read = [&](const T* from, int i) {
    return from == nullptr ? Pack<T, kLength>{} : load<kLength>(from + i, length - i);
  };
  const auto first_data = read(data, first);
  const auto first_scale = read(kIsSoftmax ? nullptr : scale, first);
  const auto first_bias = read(kIsSoftmax ? nullptr : bias, first);
  const auto fold = [&](float total, int slot, auto combine, auto term) {
    const auto take = [&](const Floats& x, int count) {
#pragma unroll
      for (int lane = 0; lane < kLength; ++lane) total = lane < count ? combine(total, term(x.at[lane])) : total;
    };
    take(converted<float>(first_data), length - first);
    for (int64_t i = first + stride; i < length; i += stride) take(converted<float>(read(data, i)), length - i);
    return across_team(total, plan.team, slot, combine);
  };
  const auto plus = [](float a, float b) { return a + b; };
  const auto itself = [](float x) { return x; };

  float shift = 0;
  float gain = 0;
  if constexpr (kIsSoftmax) {
    shift = fold(-INFINITY, 0, [](float a, float b) { return fmaxf(a, b); }, itself);
    gain = 1 / fold(0, 1, plus, [&](float x) { return expf(x - shift); });
  } else {
    const auto count = static_cast<float>(job.length);
    if (job.kind == RowJob::Kind::layer_norm) shift = fold(0, 0, plus, itself) / count;
    gain = rsqrtf(fold(0, 1, plus, [&](float x) { return (x - shift) * (x - shift); }) / count + job.epsilon);
  }

  const auto write = [&](int i, const auto& x, const auto& factors, const auto& offsets) {
    Floats y = converted<float>(x);
#pragma unroll
    for (int lane = 0; lane < kLength; ++lane) {
      y.at[lane] = (kIsSoftmax ? expf(y.at[lane] - shift) : y.at[lane] - shift) * gain;
      if (!kIsSoftmax && scale != nullptr) y.at[lane] *= static_cast<float>(factors.at[lane]);
    }
    if constexpr (!kIsSoftmax) add_to(y, offsets);
    store(operands.get<T>(0) + at.of[0] + i, converted<T>(y), length - i);
  };
  write(first, first_data, first_scale, first_bias);
  for (int64_t i = first + stride; i < length; i += stride) write(i, read(data, i), read(scale, i), read(bias, i));
}

}  // namespace

Kernel make_kernel(const RowJob& job) {
  const int vectors = std::min(ceil_div(job.length, vector_length(job.type)), 1024);
  const int team = vectors <= kWarp ? static_cast<int>(std::bit_ceil<unsigned>(vectors)) : round_up(vectors, kWarp);
  const int threads = team <= kWarp ? 128 : team;
  const Grid grid{ceil_div<int64_t>(job.rows.count, threads / team), threads, 2 * kWarp * sizeof(float)};
  return with_float_type(job.type, [&]<class T>(T) {
    return bind_job(job.kind == RowJob::Kind::softmax ? normalise<T, true> : normalise<T, false>, grid, {job, team});
  });
}

}  // namespace ortmlx::cuda
