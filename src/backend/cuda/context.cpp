#include "backend/cuda/context.h"

#include <atomic>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ortmlx::cuda {
namespace {

using Route = Layout::Route;

constexpr size_t kSmallestChunk = size_t{256} << 10U;

struct Range {
  size_t begin, end;
  size_t size() const { return end - begin; }
};

class Chunks {
 public:
  Chunks(const Layout::Side& side, size_t most)
      : side_(side), step_(round_up(std::max(kSmallestChunk, ceil_div(side.size(), most)), Layout::kAlignment)) {}

  size_t count() const { return ceil_div(side_.size(), step_); }
  Range operator[](size_t i) const {
    return {side_.begin + i * step_, std::min(side_.begin + (i + 1) * step_, side_.end)};
  }

 private:
  const Layout::Side& side_;
  size_t step_;
};

// Calls use(tensor, offset within it, part) for the part of each tensor that lies in `range`.
template <class Use>
void for_each_part(const Layout::Side& side, Range range, Use use) {
  for (size_t i = 0; i < side.offsets.size(); ++i) {
    const Range part{std::max(range.begin, side.offsets[i]), std::min(range.end, side.offsets[i] + side.sizes[i])};
    if (part.begin < part.end) use(i, part.begin - side.offsets[i], part);
  }
}

// Runs `work`, which returns a CUDA status, for each chunk on the caller's pool of threads.
template <class Work>
void in_parallel(const Threads& threads, const Gpu& gpu, size_t count, Work work) {
  std::atomic<cudaError_t> status = cudaSuccess;
  threads.for_each(count, [&](size_t index) {
    const CurrentDevice device(gpu.id);
    if (const cudaError_t error = work(index); error != cudaSuccess) status = error;
  });
  check(status);
}

// The GPU reads memory much faster than lines that a core still holds modified, so this writes past the caches.
// `to` is aligned for vectors.
void copy_uncached(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  for (; done + sizeof(__m128i) <= size; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, size - done);
}

uint64_t new_version() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

Context::Context(const Gpu& gpu) : gpu_(gpu) {
  for (Event& event : arrivals_) event = make_event(cudaEventDisableTiming);
}

// With room to spare, since sizes tend to creep up and every move costs the recordings.
void Context::reserve(const Layout& layout) {
  if (!device_ || layout.size > device_size_) {
    version_ = new_version();
    device_.reset();
    device_size_ = 0;
    const size_t size = layout.size + std::min(layout.size / 2, size_t{16} << 20U);
    device_ = allocate_on_device(Queue::kMemoryBytes + size);
    check(cudaMemsetAsync(queue().counters(), 0, Queue::kCounterBytes, stream_.get()));
    device_size_ = size;
  }
  if (layout.is_staged && layout.outputs.end > staging_size_) {
    version_ = new_version();
    staging_.reset();
    staging_size_ = 0;
    const size_t size = std::max(layout.outputs.end + layout.outputs.end / 2, Layout::kLargestForKernel);
    staging_ = allocate_pinned(size);
    staging_size_ = size;
  }
}

std::vector<void*> Context::bases(const Layout& layout) const {
  std::vector<void*> bases{nullptr, on_device(layout.outputs.end)};
  for (const auto* side : {&layout.inputs, &layout.outputs}) {
    for (const size_t offset : side->offsets) bases.push_back(on_device(offset));
  }
  return bases;
}

void Context::send(const Layout& layout, const Invocation& invocation) {
  const Layout::Side& side = layout.inputs;
  const auto is_on_device = [](const Cache& cache) { return cache.past_on_device || cache.present_on_device; };
  if (invocation.has_device_tensors || std::ranges::any_of(invocation.caches, is_on_device)) await_default_stream();
  mx::SmallVector<const void*> inputs(invocation.inputs.begin(), invocation.inputs.end());
  if (!invocation.caches.empty()) inputs.back() = mirror_.send(invocation.caches, invocation.threads);
  const auto source = [&](size_t i, size_t offset) { return static_cast<const std::byte*>(inputs[i]) + offset; };
  const auto stage = [&](Range range) {
    for_each_part(side, range, [&](size_t i, size_t offset, Range part) {
      copy_uncached(staging_.get() + part.begin, source(i, offset), part.size());
    });
  };
  const auto upload = [&](Range range, const void* from) {
    return cudaMemcpyAsync(on_device(range.begin), from, range.size(), cudaMemcpyDefault, stream_.get());
  };
  *fault() = {};
  if (layout.route(layout.outputs) == Route::list)
    listed_outputs_.list_outputs(layout.outputs, on_device(0), invocation.outputs);
  if (layout.route(side) == Route::kernel) {
    stage({side.begin, side.end});
  } else if (layout.route(side) == Route::list) {
    listed_inputs_.list_inputs(side, on_device(0), {inputs.data(), inputs.size()});
  } else if (layout.route(side) == Route::chunks) {
    const Chunks chunks(side, kMaxChunks);
    in_parallel(invocation.threads, gpu_, chunks.count(), [&](size_t i) {
      stage(chunks[i]);
      return upload(chunks[i], staging_.get() + chunks[i].begin);
    });
  } else {
    for_each_part(side, {side.begin, side.end},
                  [&](size_t i, size_t offset, Range part) { check(upload(part, source(i, offset))); });
  }
}

void Context::enqueue_before(const Layout& layout, Queue& queue) const {
  const Layout::Side& side = layout.inputs;
  if (layout.route(side) == Route::kernel) copy_bytes(queue, on_device(0), staging_.get(), side.size());
  if (layout.route(side) == Route::list) listed_inputs_.enqueue(queue);
}

void Context::enqueue_after(const Layout& layout, Queue& queue) const {
  const Layout::Side& side = layout.outputs;
  if (layout.route(side) == Route::kernel)
    copy_bytes(queue, staging_.get() + side.begin, on_device(side.begin), side.size());
  if (layout.route(side) == Route::list) listed_outputs_.enqueue(queue);
}

void Context::receive(const Layout& layout, const Invocation& invocation) {
  const Layout::Side& side = layout.outputs;
  const auto target = [&](size_t i, size_t offset) { return static_cast<std::byte*>(invocation.outputs[i]) + offset; };
  const auto unstage = [&](Range range) {
    for_each_part(side, range, [&](size_t i, size_t offset, Range part) {
      std::memcpy(target(i, offset), staging_.get() + part.begin, part.size());
    });
  };
  const auto download = [&](void* to, Range range) {
    check(cudaMemcpyAsync(to, on_device(range.begin), range.size(), cudaMemcpyDefault, stream_.get()));
  };
  if (layout.route(side) == Route::kernel) {
    check(cudaStreamSynchronize(stream_.get()));
    unstage({side.begin, side.end});
  } else if (layout.route(side) == Route::list) {
    check(cudaStreamSynchronize(stream_.get()));
    listed_outputs_.deliver();
  } else if (layout.route(side) == Route::chunks) {
    const Chunks chunks(side, kMaxChunks);
    for (size_t i = 0; i < chunks.count(); ++i) {
      download(staging_.get() + chunks[i].begin, chunks[i]);
      check(cudaEventRecord(arrivals_[i].get(), stream_.get()));
    }
    // Whichever thread is free takes the next chunk to arrive.
    std::atomic<size_t> next = 0;
    check(cudaEventSynchronize(arrivals_[0].get()));
    in_parallel(invocation.threads, gpu_, chunks.count(), [&](size_t) {
      const size_t i = next++;
      const cudaError_t status = cudaEventSynchronize(arrivals_[i].get());
      unstage(chunks[i]);
      return status;
    });
  } else {
    for_each_part(side, {side.begin, side.end},
                  [&](size_t i, size_t offset, Range part) { download(target(i, offset), part); });
    check(cudaStreamSynchronize(stream_.get()));
  }
  mirror_.receive(invocation.caches, invocation.threads);
}

}  // namespace ortmlx::cuda
