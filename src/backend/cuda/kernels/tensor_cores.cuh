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
ORTMLX_DEVICE void group_multiply(float* s, uint64_t left, uint64_t right) {
  // clang-format off
#define ORTMLX_SUMS4(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define ORTMLX_SUMS16(i) ORTMLX_SUMS4(i), ORTMLX_SUMS4(i + 4), ORTMLX_SUMS4(i + 8), ORTMLX_SUMS4(i + 12)
#define ORTMLX_NAMES16 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define ORTMLX_NAMES32 ORTMLX_NAMES16 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define ORTMLX_NAMES64 ORTMLX_NAMES32 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49" \
                                      ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define ORTMLX_WGMMA(columns, type, names, ...)                                                          \
  if constexpr (kColumns == columns)                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" names        \
                 "}, %0, %1, 1, 1, 1, 0, 0;" : "+l"(left), "+l"(right), __VA_ARGS__)
#define ORTMLX_WIDTHS(type)                                                                              \
  ORTMLX_WGMMA(32, type, ORTMLX_NAMES16, ORTMLX_SUMS16(0));                                              \
  ORTMLX_WGMMA(64, type, ORTMLX_NAMES32, ORTMLX_SUMS16(0), ORTMLX_SUMS16(16));                           \
  ORTMLX_WGMMA(128, type, ORTMLX_NAMES64, ORTMLX_SUMS16(0), ORTMLX_SUMS16(16), ORTMLX_SUMS16(32), ORTMLX_SUMS16(48))
  // clang-format on
  if constexpr (std::is_same_v<T, half>) {
    ORTMLX_WIDTHS("f16");
  } else {
    ORTMLX_WIDTHS("bf16");
  }
}

}  // namespace ortmlx::cuda
