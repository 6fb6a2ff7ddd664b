// A borrowed pool of threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ortmlx {

// The base class runs everything on the calling thread.
class Threads {
 public:
  using Task = void (*)(void* context, size_t index);

  virtual ~Threads() = default;

  // Calls `task` once for each index below `count`, and returns when all have finished.
  virtual void run(size_t count, Task task, void* context) const {
    for (size_t index = 0; index < count; ++index) task(context, index);
  }
};

}  // namespace ortmlx
