// Moves the small tensors of one direction in one kernel, each from or to wherever the caller has it.
#pragma once

#include <span>

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/layout.h"

namespace ortmlx::cuda {

class TransferList {
 public:
  // `memory` is where the side's offsets count from.
  void list_inputs(const Layout::Side& side, std::byte* memory, std::span<const void* const> tensors);
  void list_outputs(const Layout::Side& side, std::byte* memory, std::span<void* const> tensors);

  void enqueue(Queue& queue) const { copy_listed(queue, list(), count_); }

  // Once the kernel has run, completes the outputs that are in host memory.
  void deliver() const;

 private:
  Transfer* list() const { return reinterpret_cast<Transfer*>(pinned_.get() + Layout::kLargestForKernel); }
  void start();
  void add(Transfer whole);

  PinnedMemory pinned_;  // Stand-ins for host tensors, then the list.
  size_t count_ = 0;
  std::vector<Transfer> deliveries_;
};

}  // namespace ortmlx::cuda
