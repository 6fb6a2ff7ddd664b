// Places buffers in one block of memory, so that those not alive together share it.
#pragma once

#include <cstddef>
#include <span>

namespace ortmlx::steps {

struct Allocation {
  size_t size = 0;  // 0 for a buffer that is not in the arena.
  int first_step = -1;
  int last_step = -1;
  int donor = -1;  // An allocation that the first step may overwrite, if it reads that one for the last time.
  size_t offset = 0;
};

// Sets every offset, and returns the size of the arena.
size_t place(std::span<Allocation> allocations);

}  // namespace ortmlx::steps
