#include "core/bytes.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "core/error.h"
#include "core/type.h"

namespace ortmlx {
namespace {

constexpr size_t kAlignment = 64;

// Blocks this large are mapped directly, so that freeing one returns it to the system.
constexpr size_t kMappedSize = size_t{256} << 10;

[[noreturn]] void out_of_memory(size_t size) {
  throw OutOfMemory(text("out of host memory: cannot allocate ", size, " bytes"));
}

}  // namespace

Bytes allocate_bytes(size_t size) {
  if (size < kMappedSize) {
    void* block = std::aligned_alloc(kAlignment, round_up(size + 1, kAlignment));
    if (block == nullptr) out_of_memory(size);
    return {static_cast<std::byte*>(block), std::free};
  }
  void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) out_of_memory(size);
#ifdef MADV_HUGEPAGE
  madvise(block, size, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(block), [size](std::byte* mapped) { munmap(mapped, size); }};
}

void note_freed_from_heap([[maybe_unused]] size_t size) {
#ifdef __GLIBC__
  constexpr size_t kWorthReturning = size_t{16} << 20;
  static std::atomic<size_t> freed = 0;
  if (freed.fetch_add(size) + size < kWorthReturning) return;
  freed = 0;
  malloc_trim(0);
#endif
}

}  // namespace ortmlx
