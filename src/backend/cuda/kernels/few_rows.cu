// Products of a few rows, which stream their weights once, unpacking them in registers if they are quantised.
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {
namespace {

using Job = FewRowsJob;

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

// On the tensor cores, a block takes 16 columns and 8 rows, and its warps take turns at the depth. Both factors are
// permuted alike along the depth, so that each thread reads whole vectors.
constexpr int kColumns = 16;
constexpr int kRows = 8;

using Words = Pack<uint32_t, 4>;

// A thread's share of one column, in 4 bits.
struct Nibbles {
  using Element = half;
  static constexpr int kDepth = 32;

  Words words;
  half scale, zero;

  static ORTMLX_DEVICE const void* address(const Job& job, const Operands& operands, int64_t column, int k) {
    return operands.get<uint8_t>(Job::kCodes) + column * job.row_bytes() + k / 2;
  }

  static ORTMLX_DEVICE Nibbles read(const Job& job, const Operands& operands, int64_t column, int k) {
    const int64_t at = column * job.blocks + (k >> job.block_shift);
    const half* zeros = operands.get<half>(Job::kZeros);
    return {read_pack<Words>(address(job, operands, column, k)), operands.get<half>(Job::kScales)[at],
            zeros == nullptr ? half{8} : zeros[at]};
  }

  // Codes i and i + 4 of a word. Set into the mantissa of 1024, a code reads as 1024 more than itself.
  ORTMLX_DEVICE uint32_t pair(int eight, int i) const {
    const uint32_t bits = (words.at[eight] >> (4 * i) & 0x000F000FU) | 0x64006400U;
    const half2 codes = __hsub2(read_pack<half2>(&bits), __float2half2_rn(1024));
    const half2 scaled = __hmul2(__hsub2(codes, __half2half2(zero)), __half2half2(scale));
    return read_pack<uint32_t>(&scaled);
  }

  static ORTMLX_DEVICE uint32_t matching(const Words& x, int i) {
    return __byte_perm(x.at[i / 2], x.at[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
  }
};

template <class T>
struct Halves {
  using Element = T;
  static constexpr int kDepth = 8;

  Words words;

  static ORTMLX_DEVICE const void* address(const Job& job, const Operands& operands, int64_t column, int k) {
    return operands.get<T>(Job::kCodes) + column * job.right_stride + k;
  }
  static ORTMLX_DEVICE Halves read(const Job& job, const Operands& operands, int64_t column, int k) {
    return {read_pack<Words>(address(job, operands, column, k))};
  }
  ORTMLX_DEVICE uint32_t pair(int, int i) const { return words.at[i]; }
  static ORTMLX_DEVICE uint32_t matching(const Words& x, int i) { return x.at[i]; }
};

template <class Share, int kAhead>
__global__ __launch_bounds__(kThreads) void multiply_in_tiles(const __grid_constant__ Job job,
                                                              const __grid_constant__ Operands operands) {
  using T = typename Share::Element;
  constexpr int kWarpDepth = 4 * Share::kDepth;
  constexpr int kStride = kWarps * kWarpDepth;
  const int groups = ceil_div(job.rows, kRows);
  const int first_row = blockIdx.x % groups * kRows;
  const int first_column = blockIdx.x / groups * kColumns;
  const int warp = threadIdx.x / kWarp;
  const int line = threadIdx.x % kWarp / 4;
  const int quarter = threadIdx.x % 4;
  const int own = quarter * Share::kDepth;
  const auto read = [&](int upper, int k) {
    const int column = min(first_column + line + 8 * upper, job.columns - 1);
    if (k + kAhead * kStride < job.depth && quarter == 0)
      prefetch(Share::address(job, operands, column, k + kAhead * kStride));
    return k < job.depth ? Share::read(job, operands, column, k) : Share{};
  };
  if (!job.right_is_constant) await_inputs();
  Share ahead[kAhead][2];
#pragma unroll
  for (int i = 0; i < 2 * kAhead; ++i) ahead[i / 2][i % 2] = read(i % 2, warp * kWarpDepth + own + i / 2 * kStride);
  if (job.right_is_constant) await_inputs();

  const T* left = operands.get<T>(Job::kLeft) + min(first_row + line, job.rows - 1) * job.left_stride;
  float sums[4] = {};
  for (int start = warp * kWarpDepth; start < job.depth; start += kAhead * kStride) {
    constexpr int kEights = Share::kDepth / 8;
    Words x[kAhead][kEights];
#pragma unroll
    for (int i = 0; i < kAhead * kEights; ++i) {
      const int k = start + i / kEights * kStride + own + i % kEights * 8;
      x[i / kEights][i % kEights] = k < job.depth ? read_pack<Words>(left + k) : Words{};
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (start + i * kStride >= job.depth) break;
      const Share lower = ahead[i][0];
      const Share upper = ahead[i][1];
      for (int side = 0; side < 2; ++side) ahead[i][side] = read(side, start + (i + kAhead) * kStride + own);
#pragma unroll
      for (int step = 0; step < 2 * kEights; ++step) {
        const int eight = step / 2;
        const int j = step % 2 * 2;
        const Fragments right{lower.pair(eight, j), upper.pair(eight, j), lower.pair(eight, j + 1),
                              upper.pair(eight, j + 1)};
        warp_multiply<T>(sums, right, Share::matching(x[i][eight], j), Share::matching(x[i][eight], j + 1));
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
  finish<T>(job, operands, row, column, sum);
}

}  // namespace

Kernel make_kernel(const Job& job) {
  const Grid tiles{int64_t{ceil_div(job.columns, kColumns)} * ceil_div(job.rows, kRows), kThreads,
                   kWarps * kRows * kColumns * sizeof(float)};
  if (job.bits == 16) {
    if (job.rows > kRows || job.depth % 8 != 0) return nullptr;
    return bind_job(job.type == Type::f16 ? multiply_in_tiles<Halves<half>, 4> : multiply_in_tiles<Halves<bfloat16>, 4>,
                    tiles, job);
  }
  const bool has_tiles = job.type == Type::f16 && job.bits == 4 && (1 << job.block_shift) >= Nibbles::kDepth &&
                         job.depth % Nibbles::kDepth == 0;
  if (has_tiles && job.rows <= 4 * kRows) return bind_job(multiply_in_tiles<Nibbles, 2>, tiles, job);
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
