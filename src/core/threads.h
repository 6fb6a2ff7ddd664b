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

  template <class Body>
  void for_each(size_t count, Body body) const {
    run(count, [](void* self, size_t index) { (*static_cast<Body*>(self))(index); }, &body);
  }
};

}  // namespace ortmlx
