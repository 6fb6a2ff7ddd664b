// Reductions. A team of threads shares each result, and neighbouring threads read neighbouring memory.
#include <bit>
#include <cuda/std/limits>

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

using Kind = ReduceJob::Kind;

constexpr int kThreads = 256;

struct Plan {
  ReduceJob job;
  int team;
};

template <class T>
ORTMLX_DEVICE T identity(Kind kind) {
  using Limits = ::cuda::std::numeric_limits<T>;
  if (kind == Kind::min) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  if (kind == Kind::max) return Limits::has_infinity ? -Limits::infinity() : Limits::min();
  return kind == Kind::sum ? 0 : 1;
}

template <class T>
ORTMLX_DEVICE T combine(Kind kind, T a, T b) {
  const auto apply = [&](Opcode opcode) {
    with_function<T>(opcode, [&](auto function) { a = static_cast<T>(function(a, b)); });
  };
  if (kind == Kind::sum) apply(Opcode::Add);
  else if (kind == Kind::product) apply(Opcode::Multiply);
  else if (kind == Kind::min) apply(Opcode::Minimum);
  else apply(Opcode::Maximum);
  return a;
}

// The data is stored as S and summed as T.
template <class S, class T>
__global__ __launch_bounds__(kThreads) void reduce(const __grid_constant__ Plan plan,
                                                   const __grid_constant__ Operands operands) {
  constexpr int kAtOnce = 4;
  const ReduceJob& job = plan.job;
  const int abreast = kThreads / plan.team;
  const int member = job.along_kept ? threadIdx.x / abreast : threadIdx.x % plan.team;
  const int64_t index =
      int64_t{blockIdx.x / job.parts} * abreast + (job.along_kept ? threadIdx.x % abreast : threadIdx.x / plan.team);
  const int part = blockIdx.x % job.parts;
  const int64_t share = ceil_div<int64_t>(job.reduced.count, job.parts);
  const int64_t end = index < job.kept.count ? min((part + 1) * share, job.reduced.count) : 0;
  const auto at = job.kept.at(index);
  const S* data = operands.get<S>(1) + at.of[1];
  await_inputs();

  const T neutral = identity<T>(job.kind);
  T total = neutral;
  for (int64_t first = part * share + member; first < end; first += kAtOnce * plan.team) {
    T terms[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t term = first + i * plan.team;
      const int64_t offset = job.reduced.rank == 1 ? term * job.reduced.strides[0][0] : job.reduced.at(term).of[0];
      terms[i] = term < end ? static_cast<T>(data[offset]) : neutral;
    }
    total = combine(job.kind, total,
                    combine(job.kind, combine(job.kind, terms[0], terms[1]), combine(job.kind, terms[2], terms[3])));
  }
  T* own = shared_memory<T>() + threadIdx.x;
  for (int step = plan.team / 2; step > 0; step /= 2) {
    if (member >= step && member < 2 * step) *own = total;
    __syncthreads();
    if (member < step) total = combine(job.kind, total, own[job.along_kept ? step * abreast : step]);
  }
  if (member != 0 || index >= job.kept.count) return;
  if (job.scale != 1) total = static_cast<T>(total * job.scale);
  const int64_t offset = part * job.kept.count + at.of[0];
  if (job.result_type == Type::f16) operands.get<half>(0)[offset] = static_cast<float>(total);
  else if (job.result_type == Type::bf16) operands.get<bfloat16>(0)[offset] = static_cast<float>(total);
  else operands.get<T>(0)[offset] = total;
}

}  // namespace

Kernel make_kernel(const ReduceJob& job) {
  const auto wanted = static_cast<uint64_t>(ceil_div<int64_t>(job.reduced.count, 4 * job.parts));
  const auto team = static_cast<int>(std::min<uint64_t>(std::bit_ceil(wanted), job.along_kept ? 16 : kThreads));
  const Grid grid{ceil_div<int64_t>(job.kept.count, kThreads / team) * job.parts, kThreads, kThreads * sizeof(double)};
  if (job.data_type == Type::f16) return bind_job(reduce<half, float>, grid, {job, team});
  if (job.data_type == Type::bf16) return bind_job(reduce<bfloat16, float>, grid, {job, team});
  if (job.data_type == Type::f32) return bind_job(reduce<float, float>, grid, {job, team});
  if (job.data_type == Type::f64) return bind_job(reduce<double, double>, grid, {job, team});
  if (job.data_type == Type::i64) return bind_job(reduce<int64_t, int64_t>, grid, {job, team});
  if (job.data_type == Type::u64) return bind_job(reduce<uint64_t, uint64_t>, grid, {job, team});
  return bind_job(reduce<int32_t, int32_t>, grid, {job, team});
}

}  // namespace ortmlx::cuda
