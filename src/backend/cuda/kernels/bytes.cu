// Products of uint8 by int8 on the tensor cores. Each warp reads its factors straight into registers.
#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

// A warp computes a square tile, and a block a square of two by two of them.
constexpr int kTile = 32;
constexpr int kBlockTile = 2 * kTile;

// A thread's share of 64 steps of depth. Both factors are permuted alike, which leaves the sums as they are.
using Share = Pack<uint32_t, 4>;

ORTMLX_DEVICE Share read_share(const uint8_t* row, int start, int depth) {
  if (start >= depth) return {};
  const auto bytes = load<kVectorBytes>(row + start, depth - start);
  return read_pack<Share>(&bytes);
}

__global__ void multiply_bytes(const __grid_constant__ MatrixJob job, const __grid_constant__ Operands operands) {
  const int across = ceil_div(job.columns, kBlockTile);
  const int down = ceil_div(job.rows, kBlockTile);
  const int warp = threadIdx.x / kWarp;
  const int line = threadIdx.x % kWarp / 4;
  const int quarter = threadIdx.x % 4;
  const int64_t first_row = int64_t{blockIdx.x / across % down} * kBlockTile + warp / 2 * kTile;
  const int64_t first_column = int64_t{blockIdx.x % across} * kBlockTile + warp % 2 * kTile;
  const auto at = job.batch.at(blockIdx.x / across / down);
  const uint8_t* rows[4];
  const uint8_t* columns[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = operands.get<uint8_t>(1) + at.of[1] +
              std::min<int64_t>(first_row + 8 * i + line, job.rows - 1) * job.left_stride;
    columns[i] = operands.get<uint8_t>(2) + at.of[2] +
                 std::min<int64_t>(first_column + 8 * i + line, job.columns - 1) * job.right_stride;
  }
  await_inputs();

  int sums[2][4][4]{};
#pragma unroll 2
  for (int k = 0; k < job.depth; k += 4 * kVectorBytes) {
    Share a[4];
    Share b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = read_share(rows[i], k + quarter * kVectorBytes, job.depth);
      b[i] = read_share(columns[i], k + quarter * kVectorBytes, job.depth);
    }
#pragma unroll
    for (int step = 0; step < 16; ++step) {
      const int word = step / 8 * 2;
      const int i = step / 4 % 2;
      const int j = step % 4;
      int* c = sums[i][j];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
          "%3};"
          : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
          : "r"(a[2 * i].at[word]), "r"(a[2 * i + 1].at[word]), "r"(a[2 * i].at[word + 1]),
            "r"(a[2 * i + 1].at[word + 1]), "r"(b[j].at[word]), "r"(b[j].at[word + 1]));
    }
  }
#pragma unroll
  for (int pair = 0; pair < 16; ++pair) {
    const int i = pair / 4;
    const int j = pair % 4;
    const int64_t row = first_row + 8 * i + line;
    const int64_t column = first_column + 8 * j + 2 * quarter;
    const int* c = sums[i / 2][j] + i % 2 * 2;
    if (row < job.rows) {
      store(operands.get<int>(0) + at.of[0] + row * job.result_stride + column, Pack<int, 2>{c[0], c[1]},
            job.columns - column);
    }
  }
}

}  // namespace

Kernel make_byte_kernel(const MatrixJob& job) {
  const int64_t blocks = job.batch.count * ceil_div(job.rows, kBlockTile) * ceil_div(job.columns, kBlockTile);
  return bind_job(multiply_bytes, {blocks, 4 * kWarp, 0}, job);
}

}  // namespace ortmlx::cuda
