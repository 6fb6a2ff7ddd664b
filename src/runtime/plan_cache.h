// Plans by signature, bounded in bytes and in number; the least recently used goes first.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>

#include "backend/backend.h"
#include "core/host_value.h"
#include "core/weight.h"

namespace ortmlx {

// Everything needed to run one segment at one signature.
struct Plan {
  std::unique_ptr<Executable> executable;
  std::vector<HostTensor> outputs;   // Without memory.
  std::vector<WeightPtr> constants;  // Held so that other plans can share them.
  std::vector<bool> reads_argument;  // Whether a run reads its elements.
  size_t own_bytes = 0;
  bool reads_gpu_memory = false;
  mutable std::atomic_flag was_used;
};

using PlanPtr = std::shared_ptr<const Plan>;

class PlanCache {
 public:
  PlanCache(Backend& backend, size_t limit_bytes) : backend_(backend), limit_bytes_(limit_bytes) {}

  PlanPtr find(std::string_view signature);

  // Each owner keeps its latest plan even over the limit, since a run needs them all.
  void insert(const void* owner, std::string signature, PlanPtr plan);

  void clear();

 private:
  struct Entry {
    const void* owner;
    std::string signature;
    PlanPtr plan;
  };

  Backend& backend_;
  size_t limit_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // Most recently used first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> index_;
  std::unordered_map<const void*, size_t> counts_;  // Of each owner's plans.
  size_t own_bytes_ = 0;
  std::multiset<size_t> context_bytes_;  // Plans share contexts, so only the largest counts.
};

}  // namespace ortmlx
