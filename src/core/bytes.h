// Shared, uninitialised host memory, aligned for any vector instruction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace ortmlx {

using Bytes = std::shared_ptr<std::byte>;

Bytes allocate_bytes(size_t size);

inline bool overlap(const void* a, size_t a_size, const void* b, size_t b_size) {
  const auto first = reinterpret_cast<uintptr_t>(a);
  const auto second = reinterpret_cast<uintptr_t>(b);
  return first < second + b_size && second < first + a_size;
}

// For the keys of caches.
void append_bytes(std::string& key, const auto&... values) {
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

// Call after freeing a large block of someone else's. Now and then it returns the heap's free pages to the system.
void note_freed_from_heap(size_t size);

}  // namespace ortmlx
