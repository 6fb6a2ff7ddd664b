// The interface between the runtime and whatever runs a tape.
#pragma once

#include <memory>
#include <span>

#include "backend/gpu_settings.h"
#include "core/cache.h"
#include "core/threads.h"
#include "core/timeline.h"
#include "tape/tape.h"

namespace ortmlx {

// One run. Tensors are row-major, in the tape's order.
struct Invocation {
  std::span<const void* const> inputs;
  std::span<void* const> outputs;
  const Threads& threads;
  bool has_device_tensors = false;  // Otherwise the inputs and outputs are all in host memory.
  std::span<const Cache> caches{};  // If there are any, the last input is this table.
  Timeline* timeline = nullptr;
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

  // MLX's own evaluator plans every trip of a fused::Repeat, and has no fused::CachedAttention.
  virtual bool is_plain() const { return false; }

  // Whether tensors may be in the memory of an NVIDIA GPU.
  virtual bool reads_gpu_memory() const { return false; }

  // After how many runs a plan is as fast as it gets.
  virtual int runs_until_warm() const { return 1; }

  // Frees idle contexts that hold much more than the `context_bytes` still needed.
  virtual void trim(size_t /*context_bytes*/) {}
};

}  // namespace ortmlx
