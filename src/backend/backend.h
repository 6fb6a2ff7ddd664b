// The interface between the runtime and whatever runs a tape.
#pragma once

#include <memory>
#include <span>

#include "core/threads.h"
#include "tape/tape.h"

namespace ortmlx {

// One run. Tensors are row-major in host memory, in the tape's order.
struct Invocation {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  const Threads& threads;
};

// A prepared tape. Any number of threads may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual void run(const Invocation& invocation) const = 0;

  // Memory that is freed with this executable, not counting the model's weights.
  virtual size_t own_bytes() const = 0;

  // Memory that one run borrows from the back end's pool of contexts.
  virtual size_t context_bytes() const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Called on the MLX thread. The result must not outlive the back end.
  virtual std::unique_ptr<Executable> prepare(Tape tape) = 0;

  // Whether a fused::Repeat costs as much to plan as all its trips.
  virtual bool unrolls_loops() const { return false; }

  // Frees idle contexts that hold much more than the `context_bytes` still needed.
  virtual void trim(size_t /*context_bytes*/) {}
};

struct GpuSettings {
  int device_id = 0;
  bool allow_tf32 = false;
};

}  // namespace ortmlx
