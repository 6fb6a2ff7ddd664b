// Weights of 2, 4 or 8 bits: products that unpack them in registers for a few rows, and unpacking for more.
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {
namespace {

using Job = QuantizedJob;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

template <class T>
ORTMLX_DEVICE void finish(const Job& job, const Operands& operands, int row, int column, float sum) {
  const int64_t at = int64_t{row} * job.columns + column;
  Pack<float, 1> y{sum * job.alpha};
  if (const T* bias = operands.get<T>(Job::kBias)) y.at[0] += static_cast<float>(bias[column]);
  if (const T* residual = operands.get<T>(Job::kResidual)) y.at[0] += static_cast<float>(residual[at]);
  activate(y, job.activation);
  operands.get<T>(Job::kResult)[at] = static_cast<T>(y.at[0]);
}

// The eight weights of a column from `k` on.
template <class T>
ORTMLX_DEVICE Pack<float, 8> weights(const Job& job, const Operands& operands, int64_t column, int k) {
  const uint8_t* from = operands.get<uint8_t>(Job::kCodes) + column * job.row_bytes() + k / 8 * job.bits;
  const uint64_t codes = job.bits == 4 ? read_pack<uint32_t>(from)
                                       : (job.bits == 8 ? read_pack<uint64_t>(from) : read_pack<uint16_t>(from));
  const int64_t at = column * job.blocks + (k >> job.block_shift);
  const auto scale = static_cast<float>(operands.get<T>(Job::kScales)[at]);
  const T* zeros = operands.get<T>(Job::kZeros);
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

// A warp for each result.
template <class T>
__global__ void multiply_by_warps(const __grid_constant__ Job job, const __grid_constant__ Operands operands) {
  await_inputs();
  const int64_t item = first_item() / kWarp;
  const int64_t column = quotient(item, job.rows);
  const int row = item - column * job.rows;
  if (column >= job.columns) return;
  float sum = 0;
#pragma unroll 4
  for (int k = threadIdx.x % kWarp * 8; k < job.depth; k += 8 * kWarp) {
    const auto x = load<8>(operands.get<T>(Job::kLeft) + row * job.left_stride + k, job.depth - k);
    const auto w = weights<T>(job, operands, column, k);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += static_cast<float>(x.at[i]) * w.at[i];
  }
  for (int step = 1; step < kWarp; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  if (threadIdx.x % kWarp == 0) finish<T>(job, operands, row, column, sum);
}

// Float16 by 4 bits on the tensor cores. A block takes 16 columns and 8 rows, and its warps take turns at the depth.
constexpr int kColumns = 16;
constexpr int kRows = 8;
constexpr int kThreadDepth = 32;
constexpr int kWarpDepth = 4 * kThreadDepth;

// 32 codes of one column.
struct Codes {
  Pack<uint32_t, 4> words;
  half scale, zero;

  // Codes i and i + 4 of a word. Set into the mantissa of 1024, a code reads as 1024 more than itself.
  ORTMLX_DEVICE uint32_t pair(int word, int i) const {
    const uint32_t bits = (words.at[word] >> (4 * i) & 0x000F000FU) | 0x64006400U;
    const half2 codes = __hsub2(read_pack<half2>(&bits), __float2half2_rn(1024));
    const half2 scaled = __hmul2(__hsub2(codes, __half2half2(zero)), __half2half2(scale));
    return read_pack<uint32_t>(&scaled);
  }
};

__global__ __launch_bounds__(kThreads) void multiply_nibbles(const __grid_constant__ Job job,
                                                             const __grid_constant__ Operands operands) {
  const int groups = ceil_div(job.rows, kRows);
  const int first_row = blockIdx.x % groups * kRows;
  const int first_column = blockIdx.x / groups * kColumns;
  const int warp = threadIdx.x / kWarp;
  const int line = threadIdx.x % kWarp / 4;
  const int quarter = threadIdx.x % 4;
  const auto read = [&](int upper, int k) {
    if (k >= job.depth) return Codes{{}, half{}, half{}};
    const int64_t column = min(first_column + line + 8 * upper, job.columns - 1);
    const int64_t at = column * job.blocks + (k >> job.block_shift);
    const half* zeros = operands.get<half>(Job::kZeros);
    return Codes{read_pack<Pack<uint32_t, 4>>(operands.get<uint8_t>(Job::kCodes) + column * job.row_bytes() + k / 2),
                 operands.get<half>(Job::kScales)[at], zeros == nullptr ? half{8} : zeros[at]};
  };
  constexpr int kStride = kWarps * kWarpDepth;
  constexpr int kAhead = 4;
  const int own = quarter * kThreadDepth;
  if (!job.right_is_constant) await_inputs();
  Codes ahead[kAhead][2];
#pragma unroll
  for (int i = 0; i < 2 * kAhead; ++i) ahead[i / 2][i % 2] = read(i % 2, warp * kWarpDepth + own + i / 2 * kStride);
  if (job.right_is_constant) await_inputs();

  const half* left = operands.get<half>(Job::kLeft) + min(first_row + line, job.rows - 1) * job.left_stride;
  float sums[4] = {};
  for (int start = warp * kWarpDepth; start < job.depth; start += kAhead * kStride) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (start + i * kStride >= job.depth) break;
      const int k = start + i * kStride + own;
      const Codes lower = ahead[i][0];
      const Codes upper = ahead[i][1];
      ahead[i][0] = read(0, k + kAhead * kStride);
      ahead[i][1] = read(1, k + kAhead * kStride);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto x = k < job.depth ? read_pack<Pack<uint32_t, 4>>(left + k + 8 * word) : Pack<uint32_t, 4>{};
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const Fragments codes{lower.pair(word, 2 * j), upper.pair(word, 2 * j), lower.pair(word, 2 * j + 1),
                                upper.pair(word, 2 * j + 1)};
          warp_multiply<half>(sums, codes, __byte_perm(x.at[j], x.at[j + 2], 0x5410),
                              __byte_perm(x.at[j], x.at[j + 2], 0x7632));
        }
      }
    }
  }

  float* parts = shared_memory<float>();
#pragma unroll
  for (int i = 0; i < 4; ++i) parts[(warp * kRows + 2 * quarter + i % 2) * kColumns + line + i / 2 * 8] = sums[i];
  __syncthreads();
  const int row = first_row + threadIdx.x / kColumns;
  const int column = first_column + threadIdx.x % kColumns;
  if (threadIdx.x >= kRows * kColumns || row >= job.rows || column >= job.columns) return;
  float sum = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) sum += parts[other * kRows * kColumns + threadIdx.x];
  finish<half>(job, operands, row, column, sum);
}

}  // namespace

Kernel make_kernel(const Job& job) {
  const bool has_tiles =
      job.type == Type::f16 && job.bits == 4 && (1 << job.block_shift) >= kThreadDepth && job.depth % kThreadDepth == 0;
  if (has_tiles && job.rows <= 4 * kRows) {
    const int64_t blocks = int64_t{ceil_div(job.columns, kColumns)} * ceil_div(job.rows, kRows);
    return bind_job(multiply_nibbles, {blocks, kThreads, kWarps * kRows * kColumns * sizeof(float)}, job);
  }
  if (job.rows > 4) return nullptr;
  return with_float_type(job.type, [&]<class T>(T) {
    return bind_job(multiply_by_warps<T>, {ceil_div<int64_t>(int64_t{job.rows} * job.columns, kWarps), kThreads}, job);
  });
}

Kernel make_unpacking_kernel(const Job& job) {
  return with_float_type(job.type, [&]<class T>(T) {
    return bind_job(unpack<T>, Grid::covering(int64_t{job.columns} * (job.blocks << job.block_shift) / 8, kThreads),
                    job);
  });
}

}  // namespace ortmlx::cuda
