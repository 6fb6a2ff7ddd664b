// The working memory of runs, shared by all plans of a session: one context for each run in flight.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace ortmlx {

// A Context has capacity(), in bytes.
template <class Context>
class ContextPool {
  struct GiveBack {
    ContextPool* pool;
    void operator()(Context* context) const {
      const std::lock_guard lock(pool->mutex_);
      pool->idle_.emplace_back(context);
    }
  };

 public:
  using Lease = std::unique_ptr<Context, GiveBack>;

  // The context used last, whose memory is warmest, or a new one made from `arguments`.
  template <class... Arguments>
  Lease acquire(const Arguments&... arguments) {
    std::unique_ptr<Context> context;
    {
      const std::lock_guard lock(mutex_);
      if (!idle_.empty()) {
        context = std::move(idle_.back());
        idle_.pop_back();
      }
    }
    if (!context) context = std::make_unique<Context>(arguments...);
    return {context.release(), GiveBack{this}};
  }

  void trim(size_t needed) {
    const std::lock_guard lock(mutex_);
    std::erase_if(idle_, [&](const auto& context) { return context->capacity() > 2 * needed + (1U << 20U); });
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Context>> idle_;
};

}  // namespace ortmlx
