// Runs a schedule on the GPU: launch by launch at first, then as one recorded graph.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "backend/context_pool.h"
#include "backend/cuda/context.h"

namespace ortmlx::cuda {

class CudaExecutable final : public Executable {
 public:
  // Recording costs about as much as two runs, and tuning as much as hundreds.
  static constexpr int kRecordingRun = 3;
  static constexpr int kTuningRun = 32;

  // A schedule with steps on the host is not `recordable`.
  CudaExecutable(steps::Schedule schedule, bool recordable, const Gpu& gpu, ContextPool<Context>& contexts);

  void run(const Invocation& invocation) const override;
  size_t own_bytes() const override;
  size_t context_bytes() const override { return layouts_[0].size; }

 private:
  struct Recording {
    GraphInstance graph;
    uint64_t version = 0;
    bool is_tuned = false;
  };

  void enqueue(const Context& context, Queue& queue, const Invocation& invocation, bool tunes) const;
  void launch(const Context& context, const Invocation& invocation) const;
  const Layout& layout_for(const Invocation& invocation) const {
    return layouts_[invocation.has_device_tensors ? 1 : 0];
  }

  steps::Schedule schedule_;
  std::array<Layout, 2> layouts_;
  bool recordable_;
  const Gpu& gpu_;
  ContextPool<Context>& contexts_;
  mutable std::atomic<uint64_t> runs_ = 0;
  mutable std::atomic<bool> is_tuned_ = false;
  // The mutex guards the map. An entry belongs to whoever holds its context.
  mutable std::mutex mutex_;
  mutable std::map<std::pair<const Context*, bool>, Recording> recordings_;
};

}  // namespace ortmlx::cuda
