// Softmax and the norms. A team of threads shares a row.
#include <bit>

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

constexpr int kLargestTeam = 512;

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

// Each thread keeps its first kHeld vectors in registers. If kIsWhole, those are all, and are full and aligned.
template <class T, bool kIsSoftmax, int kHeld, bool kIsWhole>
__global__ __launch_bounds__(kLargestTeam) void normalise(const __grid_constant__ Plan plan,
                                                          const __grid_constant__ Operands operands) {
  constexpr int kLength = kVector<T>;
  using Vector = Pack<T, kLength>;
  const RowJob& job = plan.job;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / plan.team) + threadIdx.x / plan.team;
  const int length = row < job.rows.count ? job.length : 0;
  const int first = threadIdx.x % plan.team * kLength;
  const int stride = plan.team * kLength;
  const auto at = job.rows.at(row);
  const T* data = operands.get<T>(1) + at.of[1];
  const T* scale = kIsSoftmax ? nullptr : operands.get<T>(2);
  const T* bias = kIsSoftmax ? nullptr : operands.get<T>(3);
  const float inverse_length = 1 / static_cast<float>(job.length);
  for (int i = first; row == 0 && i < min(length, kHeld * stride); i += stride) {
    if (scale != nullptr) prefetch(scale + i);
    if (bias != nullptr) prefetch(bias + i);
  }
  await_inputs();

  struct Piece {
    Vector x{}, factors{}, offsets{};
  };
  const auto read = [&](int64_t i) {
    const auto vector = [&](const T* from) {
      return kIsWhole ? read_pack<Vector>(from + i) : load<kLength>(from + i, length - i);
    };
    Piece piece;
    if (i < length) piece.x = vector(data);
    if (i < length && scale != nullptr) piece.factors = vector(scale);
    if (i < length && bias != nullptr) piece.offsets = vector(bias);
    return piece;
  };
  Piece held[kHeld];
#pragma unroll
  for (int k = 0; k < kHeld; ++k) held[k] = read(first + k * stride);
  const auto for_each_piece = [&](auto use) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (first + k * stride < length) use(first + k * stride, held[k]);
    }
    for (int64_t i = first + kHeld * stride; !kIsWhole && i < length; i += stride) use(i, read(i));
  };
  const auto fold = [&](float total, int slot, auto combine, auto term) {
    float other = total;
    for_each_piece([&](int64_t i, const Piece& piece) {
#pragma unroll
      for (int lane = 0; lane < kLength; ++lane) {
        float& chain = lane % 2 == 0 ? total : other;
        if (kIsWhole || i + lane < length) chain = combine(chain, term(static_cast<float>(piece.x.at[lane])));
      }
    });
    return across_team(combine(total, other), plan.team, slot, combine);
  };
  const auto plus = [](float a, float b) { return a + b; };
  const auto itself = [](float x) { return x; };

  float shift = 0;
  float gain = 0;
  float logarithm = 0;
  if constexpr (kIsSoftmax) {
    shift = fold(-INFINITY, 0, [](float a, float b) { return fmaxf(a, b); }, itself);
    if (job.kind == RowJob::Kind::softmax) {
      gain = 1 / fold(0, 1, plus, [&](float x) { return expf(x - shift); });
    } else {
      const float others = fold(0, 1, plus, [&](float x) { return x - shift == 0 ? 0 : expf(x - shift); });
      logarithm = log1pf(others + (fold(0, 2, plus, [&](float x) { return x - shift == 0 ? 1.0F : 0.0F; }) - 1));
    }
  } else {
    // A true quotient, so that a constant row has no deviation at all.
    if (job.kind == RowJob::Kind::layer_norm) shift = fold(0, 0, plus, itself) / static_cast<float>(job.length);
    gain = rsqrtf(fold(0, 1, plus, [&](float x) { return (x - shift) * (x - shift); }) * inverse_length + job.epsilon);
  }
  for_each_piece([&](int64_t i, const Piece& piece) {
    auto y = converted<float>(piece.x);
#pragma unroll
    for (int lane = 0; lane < kLength; ++lane) {
      const float shifted = y.at[lane] - shift;
      if constexpr (kIsSoftmax)
        y.at[lane] = job.kind == RowJob::Kind::softmax ? expf(shifted) * gain : shifted - logarithm;
      else y.at[lane] = shifted * gain;
      if (scale != nullptr) y.at[lane] *= static_cast<float>(piece.factors.at[lane]);
    }
    if constexpr (!kIsSoftmax) add_to(y, piece.offsets);
    const Vector result = converted<T>(y);
    if constexpr (kIsWhole) move_pack<Vector>(operands.get<T>(0) + at.of[0] + i, &result);
    else store(operands.get<T>(0) + at.of[0] + i, result, length - i);
  });
}

template <class T, bool kIsSoftmax>
Kernel for_kind(const RowJob& job) {
  constexpr int kMostHeld = 3;
  const int vectors = ceil_div(job.length, kVector<T>);
  const bool is_short = vectors <= kWarp;
  const int team = is_short ? static_cast<int>(std::bit_ceil<unsigned>(vectors))
                            : round_up(std::min(ceil_div(vectors, kMostHeld), kLargestTeam), kWarp);
  const int threads = team > kWarp ? team : (job.rows.count * team <= 16384 ? 2 * kWarp : 4 * kWarp);
  const Grid grid{ceil_div<int64_t>(job.rows.count, threads / team), threads, 3 * kWarp * sizeof(float)};
  bool is_whole = job.length % kVector<T> == 0 && vectors <= team * kMostHeld;
  for (const int64_t stride : job.rows.strides[1]) is_whole &= stride % kVector<T> == 0;
  const auto whole = is_short ? normalise<T, kIsSoftmax, 1, true> : normalise<T, kIsSoftmax, kMostHeld, true>;
  return [=](const Operands& operands, const steps::Frame& frame) {
    const auto kernel = is_whole && alignment_of(operands) >= kVectorBytes ? whole : normalise<T, kIsSoftmax, 1, false>;
    Frame::of(frame).queue.launch(kernel, grid, {job, team}, operands);
  };
}

}  // namespace

Kernel make_kernel(const RowJob& job) {
  return with_float_type(job.type, [&]<class T>(T) {
    return job.kind <= RowJob::Kind::log_softmax ? for_kind<T, true>(job) : for_kind<T, false>(job);
  });
}

}  // namespace ortmlx::cuda
