#include "runtime/plan_cache.h"

namespace ortmlx {

PlanPtr PlanCache::find(std::string_view signature) {
  const std::lock_guard lock(mutex_);
  const auto found = index_.find(signature);
  if (found == index_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->plan;
}

void PlanCache::clear() {
  std::list<Entry> evicted;
  {
    const std::lock_guard lock(mutex_);
    index_.clear();
    context_bytes_.clear();
    counts_.clear();
    own_bytes_ = 0;
    evicted.swap(entries_);
  }
  backend_.trim(0);
}

void PlanCache::insert(const void* owner, std::string signature, PlanPtr plan) {
  // Shapes that never come back would otherwise fill the whole limit. Each owner adds room for a few of its own.
  constexpr size_t kMostPlans = 1024;
  constexpr size_t kPlansPerOwner = 4;
  std::list<Entry> evicted;  // Destroyed after the lock is released, since freeing may wait for a device.
  std::unique_lock lock(mutex_);
  own_bytes_ += plan->own_bytes + signature.size();
  context_bytes_.insert(plan->executable->context_bytes());
  entries_.emplace_front(owner, std::move(signature), std::move(plan));
  index_.emplace(entries_.front().signature, entries_.begin());

  ++counts_[owner];
  while (entries_.size() > kMostPlans + kPlansPerOwner * counts_.size() ||
         (entries_.size() > counts_.size() && own_bytes_ + *context_bytes_.rbegin() > limit_bytes_)) {
    const auto& [its_owner, key, oldest] = entries_.back();
    if (counts_[its_owner] == 1) {
      entries_.splice(entries_.begin(), entries_, std::prev(entries_.end()));
      continue;
    }
    --counts_[its_owner];
    own_bytes_ -= oldest->own_bytes + key.size();
    context_bytes_.erase(context_bytes_.find(oldest->executable->context_bytes()));
    index_.erase(key);
    evicted.splice(evicted.begin(), entries_, std::prev(entries_.end()));
  }
  const size_t largest = *context_bytes_.rbegin();
  lock.unlock();
  if (!evicted.empty()) backend_.trim(largest);
}

}  // namespace ortmlx
