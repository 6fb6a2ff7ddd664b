#include "backend/cuda/gpu.h"

#include <cuda.h>

#include <array>

namespace ortmlx::cuda {
namespace {

int attribute(cudaDeviceAttr which, int id) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, id));
  return value;
}

std::string name_of_gpu(int id) {
  static const auto get_name = reinterpret_cast<decltype(&cuDeviceGetName)>(driver_function("cuDeviceGetName"));
  std::array<char, 256> name{};
  get_name(name.data(), name.size() - 1, id);
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  return text(name.data(), ' ', driver);
}

// The runtime cannot tell "device 0" from "no device yet", and selecting device 0 would open a context on it.
bool has_current_context() {
  static const auto current_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  return current_context(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace

void* driver_function(const char* name) {
  void* function = nullptr;
  constexpr unsigned kOldestDriver = 13000;
  check(cudaGetDriverEntryPointByVersion(name, &function, kOldestDriver, cudaEnableDefault));
  return function;
}

void check_allocation(cudaError_t error, int id, size_t size) {
  if (error != cudaErrorMemoryAllocation) return check(error);
  cudaGetLastError();
  throw OutOfMemory(text("GPU ", id, " is out of memory: ", size, " more bytes were needed"));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

Graph make_graph() {
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0));
  return Graph(graph);
}

GraphInstance instantiate(const Graph& graph) {
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph.get()));
  return GraphInstance(instance);
}

PinnedMemory allocate_pinned(size_t size) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, size, cudaHostAllocMapped | cudaHostAllocPortable));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

// From the driver's pool, which packs small buffers together and frees without stopping other streams.
std::shared_ptr<std::byte> allocate_on_device(size_t size) {
  int id = 0;
  check(cudaGetDevice(&id));
  void* memory = nullptr;
  check_allocation(cudaMallocAsync(&memory, std::max<size_t>(size, 1), cudaStreamPerThread), id, size);
  check(cudaStreamSynchronize(cudaStreamPerThread));
  return {static_cast<std::byte*>(memory), [id](std::byte* released) {
            const CurrentDevice device(id);
            cudaFreeAsync(released, cudaStreamPerThread);
            cudaStreamSynchronize(cudaStreamPerThread);
          }};
}

void copy_now(void* to, const void* from, size_t size) {
  check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

// Never throws, so that destructors can use it. A failure shows in the next call that is checked.
CurrentDevice::CurrentDevice(int id) {
  if (cudaGetDevice(&previous_) != cudaSuccess || previous_ == id || !has_current_context()) previous_ = -1;
  cudaSetDevice(id);
}

CurrentDevice::~CurrentDevice() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

Gpu::Gpu(const GpuSettings& settings)
    : id(settings.device_id),
      settings(settings),
      name(name_of_gpu(id)),
      generation(attribute(cudaDevAttrComputeCapabilityMajor, id)),
      multiprocessors(attribute(cudaDevAttrMultiProcessorCount, id)),
      shared_bytes(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, id)) {}

}  // namespace ortmlx::cuda
