// Products of a few rows, which stream their weights once, unpacking them in registers if they are quantised.
#include "backend/cuda/kernels/few_rows.cuh"
#include "backend/cuda/kernels/tensor_cores.cuh"

namespace ortmlx::cuda {
namespace {

using Job = FewRowsJob;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

// On the tensor cores, a block takes 8 rows and one tile of 16 columns after another, and its warps take turns at the
// depth. Both factors are permuted alike along the depth, so that each thread reads whole vectors.
constexpr int kColumns = 16;
constexpr int kRows = 8;

using Words = Pack<uint32_t, 4>;

// A thread's share of one column, in 4 bits. `right` is the first operand of the factor.
struct Nibbles {
  using Element = half;
  static constexpr int kDepth = 32;
  static constexpr int kAhead = 2;

  Words words;
  half scale, zero;

  // Returns what reads the share `offset` after the one at `k`, for offsets that stay within a round.
  static ORTMLX_DEVICE auto reader(const Job& job, const Operands& operands, int right, int64_t column, int k) {
    const uint8_t* codes = operands.get<uint8_t>(right) + job.code_at(column, k);
    const half* scales = operands.get<half>(right + Job::kScales);
    const half* zeros = operands.get<half>(right + Job::kZeros);
    return [=, first = job.block_at(column, k), shift = job.block_shift](int offset) {
      const int64_t at = first + (offset >> shift);
      return Nibbles{read_pack<Words>(codes + offset / 2), scales[at], zeros == nullptr ? half{8.0F} : zeros[at]};
    };
  }

  static ORTMLX_DEVICE void fetch(const Job& job, const Operands& operands, int right, int64_t column, int k,
                                  int count) {
    prefetch_range(operands.get<uint8_t>(right) + job.code_at(column, k), count / 2);
    for (const int end : {k, k + count - 1}) prefetch_block<half>(job, operands, right, column, end);
  }

  // Codes i and i + 4 of a word. Set into the mantissa of 1024, a code reads as 1024 more than itself, or than 16
  // times itself. The whole part of the zero point is then taken off exactly.
  ORTMLX_DEVICE uint32_t pair(int eight, int i) const {
    const half2 zeros = __half2half2(zero);
    const half2 scales = __half2half2(scale);
    const half2 base = __hadd2(__hmin2(__hmax2(zeros, half2{}), __float2half2_rn(15)), __float2half2_rn(1024));
    const half2 offset = __hmul2(__hsub2(__hsub2(base, __float2half2_rn(1024)), zeros), scales);
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, 0x64006400, 0xEA;"
        : "=r"(bits)
        : "r"(words.at[eight] >> (i / 2 * 8)), "r"(0x000F000FU << (i % 2 * 4)));
    const auto raised = read_pack<half2>(&bits);
    const half2 codes = i % 2 == 0 ? __hsub2(raised, base)
                                   : __hfma2(raised, __float2half2_rn(1.0F / 16), __hsub2(__float2half2_rn(960), base));
    const half2 scaled = __hfma2(codes, scales, offset);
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
  static constexpr int kAhead = 4;

  Words words;

  static ORTMLX_DEVICE const T* address(const Job& job, const Operands& operands, int right, int64_t column, int k) {
    return operands.get<T>(right) + column * job.right_strides[right == Job::kRight ? 0 : 1] + k;
  }
  static ORTMLX_DEVICE auto reader(const Job& job, const Operands& operands, int right, int64_t column, int k) {
    return [first = address(job, operands, right, column, k)](int offset) {
      return Halves{read_pack<Words>(first + offset)};
    };
  }
  static ORTMLX_DEVICE void fetch(const Job& job, const Operands& operands, int right, int64_t column, int k,
                                  int count) {
    prefetch_range(address(job, operands, right, column, k), count * sizeof(T));
  }
  ORTMLX_DEVICE uint32_t pair(int, int i) const { return words.at[i]; }
  static ORTMLX_DEVICE uint32_t matching(const Words& x, int i) { return x.at[i]; }
};

struct Plan {
  Job job;
  int groups;  // Of rows. Each block keeps to one.
  int tiles;
  int teams;  // The blocks of one group.
};

// Shared memory holds two sets of each warp's sums, the rows, and the norm's scale.
constexpr int kSums = kWarps * kRows * kColumns;
constexpr int kMostHeldBytes = 80 << 10;

ORTMLX_ANYWHERE int64_t held_stride(const Job& job) { return int64_t{job.depth} + 8; }

int64_t shared_bytes_to_hold(const Job& job) {
  return int64_t{std::min(job.rows, kRows) + (job.is_normed ? 1 : 0)} * held_stride(job) * sizeof(half);
}

template <class Share, bool kHoldsLeft>
class Block {
  using T = typename Share::Element;
  static constexpr int kWarpDepth = 4 * Share::kDepth;
  static constexpr int kStride = kWarps * kWarpDepth;
  static constexpr int kRoundDepth = Share::kAhead * kStride;
  static constexpr int kFetchedRounds = 2;  // On their way to L2, beyond the one in registers.

 public:
  ORTMLX_DEVICE Block(const Plan& plan, const Operands& operands)
      : plan_(plan), job_(plan.job), operands_(operands), first_row_(blockIdx.x % plan.groups * kRows) {}

  ORTMLX_DEVICE void run() {
    if (!job_.right_is_constant) await_inputs();
    Round now{static_cast<int>(blockIdx.x) / plan_.groups, 0};
    read(now);
    Round fetched = after(now);
    for (int i = 0; i < kFetchedRounds; ++i, fetched = after(fetched)) fetch(fetched);
    if (job_.is_normed) hold(rows(), operands_.get<T>(Job::kNormScale));
    if (job_.right_is_constant) await_inputs();

    // Read a tile ahead, and not touched until they are needed.
    const auto addends_for = [&](int tile) {
      return is_writer(tile) ? Addends<T>::read(job_, operands_, own_row(), own_column(tile)) : Addends<T>{};
    };
    Addends<T> addends = addends_for(now.tile);
    if constexpr (kHoldsLeft) hold_left();
    const int fed = min(line(), rows() - 1);
    const T* left = kHoldsLeft ? held(fed) : given_row(fed);
    for (int turn = 0; now.tile < plan_.tiles; ++turn) {
      const int tile = now.tile;
      float sums[4] = {};
      for (; now.tile == tile; now = after(now), fetched = after(fetched)) {
        multiply(sums, left, now);
        read(after(now));
        fetch(fetched);
      }
      finish_tile(tile, sums, addends, shared_memory<float>() + turn % 2 * kSums);
      addends = addends_for(now.tile);
    }
  }

 private:
  // What a block has in flight at once.
  struct Round {
    int tile, start;
  };

  static ORTMLX_DEVICE int line() { return threadIdx.x % kWarp / 4; }
  static ORTMLX_DEVICE int own_depth() { return threadIdx.x / kWarp * kWarpDepth + threadIdx.x % 4 * Share::kDepth; }

  ORTMLX_DEVICE Round after(Round round) const {
    return round.start < job_.depth - kRoundDepth ? Round{round.tile, round.start + kRoundDepth}
                                                  : Round{round.tile + plan_.teams, 0};
  }

  // The two halves of a gated tile are the same columns of the two factors.
  ORTMLX_DEVICE int width() const { return job_.is_gated ? kColumns / 2 : kColumns; }
  ORTMLX_DEVICE int factor(int upper) const { return job_.is_gated && upper ? Job::kSecondRight : Job::kRight; }
  ORTMLX_DEVICE int column(int tile, int upper, int line) const {
    return min(tile * width() + line + (job_.is_gated ? 0 : 8 * upper), job_.columns - 1);
  }

  ORTMLX_DEVICE int rows() const { return min(job_.rows - first_row_, int{kRows}); }
  ORTMLX_DEVICE int own_row() const { return first_row_ + threadIdx.x / kColumns; }
  ORTMLX_DEVICE int own_column(int tile) const { return tile * width() + threadIdx.x % kColumns; }
  ORTMLX_DEVICE bool is_writer(int tile) const {
    return threadIdx.x < rows() * kColumns && threadIdx.x % kColumns < width() && own_column(tile) < job_.columns;
  }

  ORTMLX_DEVICE void read(Round round) {
    if (round.tile >= plan_.tiles) return;
    const int k = round.start + own_depth();
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const auto reader = Share::reader(job_, operands_, factor(upper), column(round.tile, upper, line()), k);
#pragma unroll
      for (int step = 0; step < Share::kAhead; ++step) {
        ahead_[step][upper] = step * kStride < job_.depth - k ? reader(step * kStride) : Share{};
      }
    }
  }

  ORTMLX_DEVICE void fetch(Round round) const {
    const int upper = threadIdx.x % kWarp;
    if (upper >= 2 || round.tile >= plan_.tiles) return;
    Share::fetch(job_, operands_, factor(upper), column(round.tile, upper, threadIdx.x / kWarp), round.start,
                 min(job_.depth - round.start, int{kRoundDepth}));
  }

  ORTMLX_DEVICE T* held(int index) const {
    return reinterpret_cast<T*>(shared_memory<float>() + 2 * kSums) + index * held_stride(job_);
  }

  template <class Use>
  ORTMLX_DEVICE void for_own_vectors(Use use) const {
#pragma unroll 1
    for (int k = threadIdx.x * 8; k < job_.depth; k += kThreads * 8) use(k);
  }

  ORTMLX_DEVICE void hold(int index, const T* from) const {
    for_own_vectors([&](int k) { copy_async(shared_address(held(index) + k), from + k, kVectorBytes); });
  }

  ORTMLX_DEVICE const T* given_row(int row) const {
    return operands_.get<T>(Job::kLeft) + (first_row_ + row) * job_.left_stride;
  }

  ORTMLX_DEVICE void hold_left() const {
    for (int row = 0; row < rows(); ++row) hold(row, given_row(row));
    close_copy_group();
    await_copy_groups<0>();
    if (job_.is_normed) normalise();
    __syncthreads();
  }

  ORTMLX_DEVICE void normalise() const {
    const auto vector = [&](int index, int k) { return converted<float>(read_pack<Pack<T, 8>>(held(index) + k)); };
    float* squares = shared_memory<float>() + kSums;
    for (int row = 0; row < rows(); ++row) {
      float sum = 0;
      for_own_vectors([&](int k) {
        for (const float x : vector(row, k).at) sum += x * x;
      });
      sum = warp_sum(sum);
      if (threadIdx.x % kWarp == 0) squares[row * kWarps + threadIdx.x / kWarp] = sum;
    }
    __syncthreads();
    for (int row = 0; row < rows(); ++row) {
      float sum = 0;
      for (const float part : read_pack<Pack<float, kWarps>>(squares + row * kWarps).at) sum += part;
      const float gain = rsqrtf(__fdividef(sum, static_cast<float>(job_.depth)) + job_.epsilon);
      for_own_vectors([&](int k) {
        auto x = vector(row, k);
        const auto scale = vector(rows(), k);
#pragma unroll
        for (int i = 0; i < 8; ++i) x.at[i] = x.at[i] * gain * scale.at[i];
        const auto y = converted<T>(x);
        move_pack<Words>(held(row) + k, &y);
      });
    }
  }

  ORTMLX_DEVICE void multiply(float* sums, const T* left, Round round) {
#pragma unroll
    for (int step = 0; step < Share::kAhead; ++step) {
      const int k = round.start + step * kStride + own_depth();
      const bool is_in_depth = k - threadIdx.x % 4 * Share::kDepth < job_.depth;  // For the whole warp.
      const Share& lower = ahead_[step][0];
      const Share& upper = ahead_[step][1];
#pragma unroll
      for (int eight = 0; eight < Share::kDepth / 8 && (Share::kDepth == 8 || is_in_depth); ++eight) {
        const Words x = k < job_.depth ? read_pack<Words>(left + k + 8 * eight) : Words{};
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
          const Fragments right{lower.pair(eight, j), upper.pair(eight, j), lower.pair(eight, j + 1),
                                upper.pair(eight, j + 1)};
          warp_multiply<T>(sums, right, Share::matching(x, j), Share::matching(x, j + 1));
        }
      }
    }
  }

  ORTMLX_DEVICE void finish_tile(int tile, const float* sums, Addends<T> addends, float* parts) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      parts[(threadIdx.x / kWarp * kRows + threadIdx.x % 4 * 2 + i % 2) * kColumns + line() + i / 2 * 8] = sums[i];
    }
    __syncthreads();
    if (!is_writer(tile)) return;
    const auto total = [&](int offset) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp * kRows * kColumns + threadIdx.x + offset];
      return sum;
    };
    T y = addends.finished(job_, total(0));
    if (job_.is_gated)
      y = static_cast<T>(static_cast<float>(y) * static_cast<float>(static_cast<T>(total(kColumns / 2))));
    operands_.get<T>(Job::kResult)[int64_t{own_row()} * job_.columns + own_column(tile)] = y;
  }

  const Plan& plan_;
  const Job& job_;
  const Operands& operands_;
  int first_row_;
  Share ahead_[Share::kAhead][2];
};

// Two blocks take half of a multiprocessor's registers, so the next kernel's can fetch their first weights meanwhile.
template <class Share, bool kHoldsLeft>
__global__ __launch_bounds__(kThreads, 4) void multiply_in_tiles(const __grid_constant__ Plan plan,
                                                                 const __grid_constant__ Operands operands) {
  Block<Share, kHoldsLeft>(plan, operands).run();
}

}  // namespace

bool has_tiles(const Job& job) {
  if (job.is_normed && shared_bytes_to_hold(job) > kMostHeldBytes) return false;
  if (!job.is_quantized()) return is_half(job.type) && job.rows <= kRows && job.depth % 8 == 0;
  return job.type == Type::f16 && job.bits == 4 && (1 << job.block_shift) >= Nibbles::kDepth &&
         job.depth % Nibbles::kDepth == 0 && job.rows <= 4 * kRows;
}

Kernel make_tile_kernel(const Gpu& gpu, const Job& job) {
  Plan plan{job, ceil_div(job.rows, kRows), ceil_div(job.columns, job.is_gated ? kColumns / 2 : kColumns), 0};
  const bool holds_left = job.is_normed || shared_bytes_to_hold(job) <= kMostHeldBytes / 2;
  const int turns = ceil_div(plan.tiles, std::max(2 * gpu.multiprocessors / plan.groups, 1));
  plan.teams = ceil_div(plan.tiles, turns);
  const Grid grid{int64_t{plan.teams} * plan.groups, kThreads,
                  static_cast<int>(2 * kSums * sizeof(float) + (holds_left ? shared_bytes_to_hold(job) : 0))};
  const auto bound = [&]<class Share>(Share) {
    return bind_job(holds_left ? multiply_in_tiles<Share, true> : multiply_in_tiles<Share, false>, grid, plan);
  };
  if (job.is_quantized()) return bound(Nibbles{});
  return job.type == Type::f16 ? bound(Halves<half>{}) : bound(Halves<bfloat16>{});
}

}  // namespace ortmlx::cuda
