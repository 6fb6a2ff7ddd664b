// Stands in on the GPU for caches that the caller holds in host memory.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/gpu.h"

namespace ortmlx::cuda {

// The caller may have changed any row since the last run, so every run sends all that it keeps. Only the new rows
// come back.
class CacheMirror {
 public:
  size_t capacity() const { return device_size_; }

  // Returns the table that the kernels read, which is valid until the next call.
  const Cache* send(std::span<const Cache> caches, const Threads& threads);

  // Called once the kernels have finished.
  void receive(std::span<const Cache> caches, const Threads& threads) const;

 private:
  // Points the table into the memory, and returns how much of the pinned and of the device's it needs.
  std::pair<size_t, size_t> lay_out(std::span<const Cache> caches);

  std::vector<Cache> table_;
  PinnedMemory pinned_;
  std::shared_ptr<std::byte> device_;
  size_t pinned_size_ = 0, device_size_ = 0;
};

}  // namespace ortmlx::cuda
