// The instructions that feed and drive the tensor cores.
#pragma once

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {

ORTMLX_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to fill a vector of shared memory with `bytes` from global memory, and zeros after them.
ORTMLX_DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

ORTMLX_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
ORTMLX_DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// An mbarrier in shared memory. Its rounds are numbered from 0.
struct Barrier {
  uint32_t address;

  ORTMLX_DEVICE void prepare(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  ORTMLX_DEVICE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }
  ORTMLX_DEVICE void expect(int bytes) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#endif
  }
  ORTMLX_DEVICE void arrive_expecting(int bytes) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#endif
  }
  ORTMLX_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  ORTMLX_DEVICE void await(int round) const {
#if __CUDA_ARCH__ >= 900
#define ORTMLX_WAIT "try_wait"
#else
#define ORTMLX_WAIT "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." ORTMLX_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(address),
                 "r"(round & 1)
                 : "memory");
#undef ORTMLX_WAIT
  }
};

// Starts to copy a box of a mapped tensor, whose bytes `barrier` must expect. Hopper and later.
ORTMLX_DEVICE void copy_box(uint32_t to, const void* map, int x, int y, int z, Barrier barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4}], [%5];" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier.address)
      : "memory");
#endif
}

// True in one lane of a whole warp, in a way that the compiler can tell.
ORTMLX_DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
#else
  return threadIdx.x % kWarp == 0;
#endif
}

ORTMLX_DEVICE void prefetch_map(const void* map) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
#endif
}

// Makes what this thread has seen written to shared memory visible to box copies and to groups of warps.
ORTMLX_DEVICE void publish_shared_memory() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
struct alignas(16) Fragments {
  uint32_t at[4];
};

ORTMLX_DEVICE Fragments load_fragments(uint32_t row) {
  Fragments f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(row)
               : "memory");
  return f;
}

ORTMLX_DEVICE Fragments load_transposed_fragments(uint32_t row) {
  Fragments f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(row)
               : "memory");
  return f;
}

// Adds a product of 16 rows by 8 columns, 32 bytes deep, with float read as TF32. Lane 4r + c holds the sums
// of columns 2c and 2c + 1, first in row r and then in row r + 8.
template <class T>
ORTMLX_DEVICE void warp_multiply(float* sums, const Fragments& left, uint32_t right0, uint32_t right1) {
#define ORTMLX_MMA(shape, type)                                    \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "               \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right0), "r"(right1))
  if constexpr (std::is_same_v<T, half>) ORTMLX_MMA("m16n8k16", "f16");
  else if constexpr (std::is_same_v<T, bfloat16>) ORTMLX_MMA("m16n8k16", "bf16");
  else ORTMLX_MMA("m16n8k8", "tf32");
#undef ORTMLX_MMA
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpGroups = true;
#else
constexpr bool kHasWarpGroups = false;
#endif

// Describes rows of 128 bytes in shared memory, the vectors of row r permuted by XOR with r % 8.
ORTMLX_DEVICE uint64_t swizzled_rows(uint32_t address) {
  constexpr uint64_t kLayout = uint64_t{1} << 62U | uint64_t{64} << 32U | uint64_t{1} << 16U;
  return kLayout | (address & 0x3FFFFU) >> 4U;
}

// Starts the same for 64 rows and up to 128 columns, on four warps, straight from shared memory.
template <class T, int kColumns>
ORTMLX_DEVICE void group_multiply(float* s, uint64_t left, uint64_t right, int adds) {
  // clang-format off
#define ORTMLX_SUMS4(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define ORTMLX_SUMS16(i) ORTMLX_SUMS4(i), ORTMLX_SUMS4(i + 4), ORTMLX_SUMS4(i + 8), ORTMLX_SUMS4(i + 12)
#define ORTMLX_NAMES16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ORTMLX_NAMES32 ORTMLX_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ORTMLX_NAMES64 ORTMLX_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                      ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ORTMLX_WGMMA(columns, type, names, factors, flag, ...)                                           \
  if constexpr (kColumns == columns)                                                                     \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0; wgmma.mma_async.sync.aligned.m64n"   \
                 #columns "k16.f32." type "." type " {" names "}, " factors ", adds, 1, 1, 0, 0; }"      \
                 : __VA_ARGS__ : "l"(left), "l"(right), "r"(adds))
#define ORTMLX_WIDTHS(type)                                                                              \
  ORTMLX_WGMMA(32, type, ORTMLX_NAMES16, "%16, %17", "%18", ORTMLX_SUMS16(0));                           \
  ORTMLX_WGMMA(64, type, ORTMLX_NAMES32, "%32, %33", "%34", ORTMLX_SUMS16(0), ORTMLX_SUMS16(16));        \
  ORTMLX_WGMMA(128, type, ORTMLX_NAMES64, "%64, %65", "%66", ORTMLX_SUMS16(0), ORTMLX_SUMS16(16),        \
               ORTMLX_SUMS16(32), ORTMLX_SUMS16(48))
  // clang-format on
  if constexpr (std::is_same_v<T, half>) {
    ORTMLX_WIDTHS("f16");
  } else {
    ORTMLX_WIDTHS("bf16");
  }
}

}  // namespace ortmlx::cuda
