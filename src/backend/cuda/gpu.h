// The CUDA runtime behind exceptions and owning handles.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "backend/gpu_settings.h"
#include "core/error.h"

namespace ortmlx::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or it would be reported again by the next call.
  if (error == cudaErrorMemoryAllocation) throw OutOfMemory("CUDA: out of memory");
  fail("CUDA: ", cudaGetErrorString(error));
}

// Of `size` bytes on GPU `id`.
void check_allocation(cudaError_t error, int id, size_t size);

// Errors are dropped, since a handle may outlive the runtime when the process exits.
template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <class Pointer, auto kDestroy>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy<kDestroy>>;

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;
using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;
using GraphInstance = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;
using PinnedMemory = Handle<std::byte*, cudaFreeHost>;

// Looked up at run time, so that building needs no driver.
void* driver_function(const char* name);

Stream make_stream();
Event make_event(unsigned flags);
Graph make_graph();
GraphInstance instantiate(const Graph& graph);
PinnedMemory allocate_pinned(size_t size);

// On the current device. Nothing in flight may use it when the last owner lets go.
std::shared_ptr<std::byte> allocate_on_device(size_t size);

// Waits for the caller's work on the default stream, where torch puts it.
inline void await_default_stream() { check(cudaStreamSynchronize(cudaStreamLegacy)); }

// Copies in any direction, and waits.
void copy_now(void* to, const void* from, size_t size);

// Makes a device current for a scope. The calling thread is the user's, so its choice is put back.
class CurrentDevice {
 public:
  explicit CurrentDevice(int id);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  int previous_ = -1;
};

// What kernels are fitted to.
struct Gpu {
  explicit Gpu(const GpuSettings& settings);

  int id;
  GpuSettings settings;
  std::string name;  // With the version of its driver.
  int generation;    // The major compute capability.
  int multiprocessors;
  int shared_bytes;  // The most that a block may have.

  // Clusters of blocks, and kernels that start while the one before them still runs.
  bool has_hopper_features() const { return generation >= 9; }
};

}  // namespace ortmlx::cuda
