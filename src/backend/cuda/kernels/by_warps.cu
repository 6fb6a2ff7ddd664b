// Products of very few rows without the tensor cores, in float32 or with quantised weights of any format.
#include "backend/cuda/kernels/few_rows.cuh"

namespace ortmlx::cuda {
namespace {

using Job = FewRowsJob;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

// The eight weights of a column from `k` on.
template <class T>
ORTMLX_DEVICE Pack<float, 8> weights(const Job& job, const Operands& operands, int64_t column, int k) {
  const uint8_t* from = operands.get<uint8_t>(Job::kRight) + job.code_at(column, k);
  const uint64_t codes = job.bits == 4 ? read_pack<uint32_t>(from)
                                       : (job.bits == 8 ? read_pack<uint64_t>(from) : read_pack<uint16_t>(from));
  const int64_t at = job.block_at(column, k);
  const auto scale = static_cast<float>(operands.get<T>(Job::kRight + Job::kScales)[at]);
  const T* zeros = operands.get<T>(Job::kRight + Job::kZeros);
  const float zero = zeros == nullptr ? static_cast<float>(1 << (job.bits - 1)) : static_cast<float>(zeros[at]);
  Pack<float, 8> result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    result.at[i] =
        (static_cast<float>(static_cast<uint32_t>(codes >> (i * job.bits)) & ((1U << job.bits) - 1)) - zero) * scale;
  }
  return result;
}

template <class T>
__global__ void unpack(const __grid_constant__ Job job, const __grid_constant__ Operands operands) {
  await_inputs();
  const int eights = (job.blocks << job.block_shift) / 8;
  for (int64_t item = first_item(); item < int64_t{job.columns} * eights; item += item_stride()) {
    const int64_t column = quotient(item, eights);
    store(operands.get<T>(Job::kResult) + item * 8,
          converted<T>(weights<T>(job, operands, column, (item - column * eights) * 8)), 8);
  }
}

// A warp for each result. `share` returns a lane's part of the sum, given the row of the left factor and the column.
template <class T, class Share>
ORTMLX_DEVICE void multiply(const Job& job, const Operands& operands, Share share) {
  const int64_t item = first_item() / kWarp;
  const int64_t column = quotient(item, job.rows);
  const int row = item - column * job.rows;
  if (column >= job.columns) return;
  const float sum = warp_sum(share(operands.get<T>(Job::kLeft) + row * job.left_stride, column));
  if (threadIdx.x % kWarp != 0) return;
  operands.get<T>(Job::kResult)[int64_t{row} * job.columns + column] =
      Addends<T>::read(job, operands, row, column).finished(job, sum);
}

template <class T>
__global__ void multiply_codes(const __grid_constant__ Job job, const __grid_constant__ Operands operands) {
  multiply<T>(job, operands, [&](const T* left, int64_t column) {
    if (const int k = threadIdx.x % kWarp * 128; k < job.depth) {
      prefetch(operands.get<uint8_t>(Job::kRight) + job.code_at(column, k));
      prefetch_block<T>(job, operands, Job::kRight, column, k);
    }
    await_inputs();
    float sum = 0;
#pragma unroll 4
    for (int k = threadIdx.x % kWarp * 8; k < job.depth; k += 8 * kWarp) {
      const auto x = load<8>(left + k, job.depth - k);
      const auto w = weights<T>(job, operands, column, k);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += static_cast<float>(x.at[i]) * w.at[i];
    }
    return sum;
  });
}

__global__ void multiply_floats(const __grid_constant__ Job job, const __grid_constant__ Operands operands) {
  using Vector = Pack<float, 4>;
  constexpr int kAtOnce = 4;
  constexpr int kStride = 4 * kWarp;
  multiply<float>(job, operands, [&](const float* left, int64_t column) {
    const float* right = operands.get<float>(Job::kRight) + column * job.right_strides[0];
    const int whole = job.depth / 4 * 4;
    const int lane = threadIdx.x % kWarp;
    const auto read = [&](const float* from, int64_t start) {
      Pack<Vector, kAtOnce> vectors{};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (start + i * kStride < whole) vectors.at[i] = read_pack<Vector>(from + start + i * kStride);
      }
      return vectors;
    };
    if (!job.right_is_constant) await_inputs();
    auto w = read(right, 4 * lane);
    if (job.right_is_constant) await_inputs();
    Vector sums{lane < job.depth - whole ? left[whole + lane] * right[whole + lane] : 0};
    for (int64_t start = 4 * lane; start < whole; start += kAtOnce * kStride) {
      const auto x = read(left, start);
      const auto next = read(right, start + kAtOnce * kStride);
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) sums.at[i % 4] += x.at[i / 4].at[i % 4] * w.at[i / 4].at[i % 4];
      w = next;
    }
    return sums.at[0] + sums.at[1] + (sums.at[2] + sums.at[3]);
  });
}

}  // namespace

bool suits_warps(const Job& job) {
  if (job.is_quantized()) return job.rows <= 4;
  // A long sum with few results is better split among blocks.
  return job.type == Type::f32 && job.rows <= 2 && job.depth <= std::max<int64_t>(2048, int64_t{4} * job.columns);
}

Kernel make_warp_kernel(const Job& job) {
  const Grid grid{ceil_div<int64_t>(int64_t{job.rows} * job.columns, kWarps), kThreads};
  if (!job.is_quantized()) return bind_job(multiply_floats, grid, job);
  return with_float_type(job.type, [&]<class T>(T) { return bind_job(multiply_codes<T>, grid, job); });
}

Kernel make_unpacking_kernel(const Job& job) {
  return with_float_type(job.type, [&]<class T>(T) {
    return bind_job(unpack<T>, Grid::covering(int64_t{job.columns} * (job.blocks << job.block_shift) / 8, kThreads),
                    job);
  });
}

}  // namespace ortmlx::cuda
