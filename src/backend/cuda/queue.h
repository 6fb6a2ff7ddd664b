// Where the work of a run goes: straight to a stream, or into a graph to be replayed.
#pragma once

#include <algorithm>

#include "backend/cuda/gpu.h"
#include "backend/steps/kernel.h"

namespace ortmlx::cuda {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;

  // A thread for each item as far as a grid can reach; kernels stride over the rest.
  static Grid covering(int64_t items, int threads, int shared_bytes = 0) {
    return {std::clamp<int64_t>(ceil_div<int64_t>(items, threads), 1, int64_t{1} << 22), threads, shared_bytes};
  }
};

// Graphs are built node by node. Capturing a stream would make other threads' device-wide calls fail.
class Queue {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{4} << 20U;
  static constexpr int kCounters = 1024;
  static constexpr size_t kCounterBytes = kCounters * sizeof(unsigned);
  static constexpr size_t kMemoryBytes = kCounterBytes + kWorkspaceBytes;

  // `memory` holds the counters and then the workspace.
  Queue(const Gpu& gpu, cudaStream_t stream, std::byte* memory) : gpu_(gpu), stream_(stream), memory_(memory) {}

  cudaStream_t stream() const { return stream_; }
  bool is_recording() const { return graph_ != nullptr; }
  void* workspace() const { return memory_ + kCounterBytes; }

  // Every kernel finds them zero, and leaves them so.
  unsigned* counters() const { return reinterpret_cast<unsigned*>(memory_); }

  // A graph of what `enqueue` puts in the queue that it is given.
  GraphInstance record(const std::function<void(Queue&)>& enqueue) const;

  // The kernel may start while the one before runs, but after all earlier ones have finished. Until it calls
  // await_inputs(), it may write only a fault, and read only what the one before does not write.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Grid& grid, const std::type_identity_t<Parameters>&... arguments) {
    const void* addresses[] = {&arguments...};
    launch(reinterpret_cast<const void*>(kernel), grid, const_cast<void**>(addresses));
  }

  // Work recorded elsewhere, in both its forms.
  void add(const Graph& graph, const GraphInstance& instance);

  // Work that a library puts on stream().
  void call(const std::function<void()>& library);

 private:
  void launch(const void* kernel, const Grid& grid, void** arguments);

  const Gpu& gpu_;
  cudaStream_t stream_;
  std::byte* memory_;
  cudaGraph_t graph_ = nullptr;
  std::vector<cudaGraphNode_t> last_nodes_;
  bool last_is_ours_ = false;
};

struct Frame : steps::Frame {
  Queue& queue;
  bool tunes;  // Kernels with several ways to do their job time them first.

  static const Frame& of(const steps::Frame& frame) { return static_cast<const Frame&>(frame); }
};

}  // namespace ortmlx::cuda
