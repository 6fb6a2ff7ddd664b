// What all kernels share: element types, vector accesses, and ordering against the kernel before.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/kernels/kernels.h"

#define ORTMLX_DEVICE __device__ __forceinline__

namespace ortmlx::cuda {

using namespace steps;
using bfloat16 = __nv_bfloat16;

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

template <class T>
constexpr int kVector = kVectorBytes / sizeof(T);

// Waits until the kernel before has finished, and lets the one after begin its own preparations. In this order, so
// that at most two kernels overlap.
ORTMLX_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Harmless even while the memory is still being written.
ORTMLX_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Whole, aligned vectors. Before Hopper it does nothing.
ORTMLX_DEVICE void prefetch_range(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

ORTMLX_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

template <class T>
ORTMLX_DEVICE T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return reinterpret_cast<T*>(memory);
}

ORTMLX_DEVICE int64_t first_item() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
ORTMLX_DEVICE int64_t item_stride() { return int64_t{gridDim.x} * blockDim.x; }

// Division of numbers below 2^31 by a multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value) : value_(value) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(value)) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32U) / value + 1);
  }

  // Returns the remainder, and leaves the quotient in `n`.
  ORTMLX_DEVICE int peel(int& n) const {
    const int whole = n;
    n = static_cast<int>((__umulhi(n, multiplier_) + n) >> shift_);
    return whole - n * value_;
  }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1, shift_ = 0;
};

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < kVectorBytes ? sizeof(T) * kCount : kVectorBytes) Pack {
  T at[kCount];
};

template <class To, class From, int kCount>
ORTMLX_DEVICE Pack<To, kCount> converted(const Pack<From, kCount>& from) {
  Pack<To, kCount> to;
#pragma unroll
  for (int i = 0; i < kCount; ++i) to.at[i] = static_cast<To>(from.at[i]);
  return to;
}

// The half types have copy constructors that would split one wide access into many.
template <class P>
ORTMLX_DEVICE void move_pack(void* to, const void* from) {
  using Bits =
      Pack<std::conditional_t<sizeof(P) % 4 == 0, uint32_t, uint8_t>, sizeof(P) / (sizeof(P) % 4 == 0 ? 4 : 1)>;
  *static_cast<Bits*>(to) = *static_cast<const Bits*>(from);
}

template <class P>
ORTMLX_DEVICE P read_pack(const void* from) {
  P pack;
  move_pack<P>(&pack, from);
  return pack;
}

template <class P>
ORTMLX_DEVICE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(P) == 0;
}

// The first `count` elements, in one access if they allow it. The others are zero.
template <int kCount, class T>
ORTMLX_DEVICE Pack<T, kCount> load(const T* from, int count, int64_t stride = 1) {
  using P = Pack<T, kCount>;
  if (count >= kCount && stride == 1 && is_aligned<P>(from)) return read_pack<P>(from);
  P pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack.at[i] = i < count ? from[i * stride] : T{};
  return pack;
}

template <int kCount, class T>
ORTMLX_DEVICE void store(T* to, const Pack<T, kCount>& pack, int count, int64_t stride = 1) {
  using P = Pack<T, kCount>;
  if (count >= kCount && stride == 1 && is_aligned<P>(to)) return move_pack<P>(to, &pack);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) to[i * stride] = pack.at[i];
  }
}

ORTMLX_DEVICE float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

ORTMLX_DEVICE double gelu(double x) { return activated(x, Activation::gelu); }

ORTMLX_DEVICE float gelu(float x) {
  constexpr float kFit[] = {ORTMLX_NORMAL_TAIL_FIT};
  const float t = fabsf(x);
  float exponent = kFit[std::size(kFit) - 1];
#pragma unroll
  for (int i = std::size(kFit) - 2; i >= 0; --i) exponent = fmaf(exponent, t, kFit[i]);
  const float tail = t > kNormalTailVanishes ? 0 : power_of_two(exponent);
  return x * (x < 0 ? tail : 1 - tail);
}

// Chooses once, rather than for each element.
template <class T, int kCount>
ORTMLX_DEVICE void activate(Pack<T, kCount>& pack, Activation kind) {
  const auto apply = [&](Activation known) {
#pragma unroll
    for (T& x : pack.at) x = known == Activation::gelu ? gelu(x) : activated(x, known);
  };
  switch (kind) {
    case Activation::none: return;
    case Activation::relu: return apply(Activation::relu);
    case Activation::relu6: return apply(Activation::relu6);
    case Activation::gelu: return apply(Activation::gelu);
    case Activation::gelu_tanh: return apply(Activation::gelu_tanh);
    case Activation::silu: return apply(Activation::silu);
    case Activation::hard_swish: return apply(Activation::hard_swish);
  }
}

template <class T, int kCount>
ORTMLX_DEVICE void add_to(Pack<float, kCount>& sums, const Pack<T, kCount>& terms) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums.at[i] += static_cast<float>(terms.at[i]);
}

// Calls `use` with a value of the C++ type for float32, float16 or bfloat16.
template <class Use>
auto with_float_type(Type type, Use use) {
  if (type == Type::f16) return use(half{});
  if (type == Type::bf16) return use(bfloat16{});
  return use(float{});
}

// A step that launches `kernel` with its job and the operands.
template <class Job>
Kernel bind_job(void (*kernel)(Job, Operands), const Grid& grid, const Job& job) {
  return [=](const Operands& operands, const steps::Frame& frame) {
    Frame::of(frame).queue.launch(kernel, grid, job, operands);
  };
}

}  // namespace ortmlx::cuda
