// Shared, uninitialised host memory, aligned for any vector instruction.
#pragma once

#include <cstddef>
#include <memory>

namespace ortmlx {

using Bytes = std::shared_ptr<std::byte>;

Bytes allocate_bytes(size_t size);

// Call after freeing a large block of someone else's. Now and then it returns the heap's free pages to the system.
void note_freed_from_heap(size_t size);

}  // namespace ortmlx
