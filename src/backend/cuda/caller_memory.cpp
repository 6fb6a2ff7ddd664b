#include "backend/cuda/caller_memory.h"

#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

#include "backend/cuda/gpu.h"

namespace ortmlx::cuda {
namespace {

// ONNX Runtime allocates the inputs and outputs of every run anew. The driver's pool keeps some freed memory at hand,
// but costs a trip to the GPU, so a few small blocks are kept here.
class Pool {
 public:
  // The device must be current.
  static Pool& of(int id) {
    static std::mutex mutex;
    static auto& pools = *std::make_unique<std::map<int, Pool>>().release();
    const std::lock_guard lock(mutex);
    return pools.try_emplace(id, id).first->second;
  }

  explicit Pool(int id) : id_(id) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = id;
    check(cudaMemPoolCreate(&pool_, &properties));
    uint64_t kept = uint64_t{256} << 20U;
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept));
  }

  void* allocate(size_t size) {
    if (size > kLargestKept) return from_driver(size);
    size = std::bit_ceil(size);
    const std::lock_guard lock(mutex_);
    std::vector<void*>& idle = idle_[size];
    if (idle.empty()) idle.push_back(from_driver(size));
    void* memory = idle.back();
    idle.pop_back();
    small_sizes_.emplace(memory, size);
    return memory;
  }

  void release(void* memory) {
    cudaStreamSynchronize(cudaStreamLegacy);
    if (keep(memory)) return;
    cudaFreeAsync(memory, cudaStreamLegacy);
    cudaStreamSynchronize(cudaStreamLegacy);
  }

 private:
  static constexpr size_t kLargestKept = size_t{1} << 20U;
  static constexpr size_t kMostOfOneSize = 8;

  void* from_driver(size_t size) const {
    void* memory = nullptr;
    check_allocation(cudaMallocFromPoolAsync(&memory, size, pool_, cudaStreamLegacy), id_, size);
    await_default_stream();
    return memory;
  }

  bool keep(void* memory) {
    const std::lock_guard lock(mutex_);
    const auto entry = small_sizes_.extract(memory);
    if (!entry || idle_[entry.mapped()].size() == kMostOfOneSize) return false;
    idle_[entry.mapped()].push_back(memory);
    return true;
  }

  int id_;
  cudaMemPool_t pool_ = nullptr;
  std::mutex mutex_;
  std::map<void*, size_t> small_sizes_;  // Of the blocks in use.
  std::map<size_t, std::vector<void*>> idle_;
};

}  // namespace

void* allocate_for_caller(int id, size_t size) {
  const CurrentDevice device(id);
  return Pool::of(id).allocate(size);
}

void release_for_caller(int id, void* memory) {
  const CurrentDevice device(id);
  Pool::of(id).release(memory);
}

void copy_for_caller(void* to, const void* from, size_t size) {
  if (size == 0) return;
  std::array<cudaPointerAttributes, 2> ends{};
  check(cudaPointerGetAttributes(&ends[0], from));
  check(cudaPointerGetAttributes(&ends[1], to));
  const CurrentDevice device(std::max(ends[ends[0].type == cudaMemoryTypeDevice ? 0 : 1].device, 0));
  check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, cudaStreamLegacy));
  await_default_stream();
}

}  // namespace ortmlx::cuda
