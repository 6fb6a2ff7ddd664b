// The stream and the memory of one run in flight, and the copies between them and the caller's tensors.
#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/cuda/cache_mirror.h"
#include "backend/cuda/transfer_list.h"

namespace ortmlx::cuda {

// The GPU must be current whenever a context is made or used.
class Context {
 public:
  explicit Context(const Gpu& gpu);

  size_t capacity() const { return device_size_ + mirror_.capacity(); }

  // Changes whenever the memory moves, and is never shared with another context.
  uint64_t version() const { return version_; }

  void reserve(const Layout& layout);
  Queue queue() const { return {gpu_, stream_.get(), device_.get()}; }
  std::vector<void*> bases(const Layout& layout) const;
  steps::Fault* fault() const { return reinterpret_cast<steps::Fault*>(fault_.get()); }

  // A run is send, the steps between enqueue_before and enqueue_after, then receive, which waits for it all.
  void send(const Layout& layout, const Invocation& invocation);
  void enqueue_before(const Layout& layout, Queue& queue) const;
  void enqueue_after(const Layout& layout, Queue& queue) const;
  void receive(const Layout& layout, const Invocation& invocation);

  // Waits for whatever a failed run left behind.
  void drain() const { cudaStreamSynchronize(stream_.get()); }

 private:
  static constexpr size_t kMaxChunks = 16;

  std::byte* on_device(size_t offset) const { return device_.get() + Queue::kMemoryBytes + offset; }

  const Gpu& gpu_;
  Stream stream_ = make_stream();
  std::array<Event, kMaxChunks> arrivals_;
  PinnedMemory fault_ = allocate_pinned(sizeof(steps::Fault));
  CacheMirror mirror_;
  TransferList listed_inputs_, listed_outputs_;
  PinnedMemory staging_;
  std::shared_ptr<std::byte> device_;
  size_t staging_size_ = 0, device_size_ = 0;
  uint64_t version_ = 0;
};

}  // namespace ortmlx::cuda
