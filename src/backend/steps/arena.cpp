#include "backend/steps/arena.h"

#include <algorithm>
#include <map>
#include <vector>

#include "core/type.h"

namespace ortmlx::steps {
namespace {

// What CUDA's libraries ask of their operands.
constexpr size_t kAlignment = 256;

// First fit keeps reusing low addresses, which are the ones still in cache.
class FreeList {
 public:
  size_t take(size_t size) {
    auto gap =
        std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= size || g.first + g.second == end_; });
    const auto [offset, room] = gap == gaps_.end() ? std::pair<const size_t, size_t>(end_, 0) : *gap;
    if (gap != gaps_.end()) gaps_.erase(gap);
    if (room > size) gaps_.emplace(offset + size, room - size);
    end_ = std::max(end_, offset + size);
    return offset;
  }

  void give_back(size_t offset, size_t size) {
    auto gap = gaps_.emplace(offset, size).first;
    if (gap != gaps_.begin() && std::prev(gap)->first + std::prev(gap)->second == offset) --gap;
    for (auto next = std::next(gap); next != gaps_.end() && gap->first + gap->second == next->first;) {
      gap->second += next->second;
      next = gaps_.erase(next);
    }
  }

  size_t end() const { return end_; }

 private:
  std::map<size_t, size_t> gaps_;
  size_t end_ = 0;
};

}  // namespace

size_t place(std::span<Allocation> allocations) {
  std::vector<Allocation*> by_birth;
  for (Allocation& allocation : allocations) {
    allocation.size = round_up(allocation.size, kAlignment);
    if (allocation.size > 0 && allocation.first_step >= 0) by_birth.push_back(&allocation);
  }
  std::ranges::stable_sort(by_birth, {}, &Allocation::first_step);

  FreeList free;
  std::multimap<int, Allocation*> by_death;
  for (Allocation* allocation : by_birth) {
    while (!by_death.empty() && by_death.begin()->first < allocation->first_step) {
      const Allocation* dead = by_death.begin()->second;
      if (dead->size > 0) free.give_back(dead->offset, dead->size);
      by_death.erase(by_death.begin());
    }
    Allocation* donor = allocation->donor < 0 ? nullptr : &allocations[allocation->donor];
    if (donor != nullptr && donor->last_step == allocation->first_step && donor->size == allocation->size) {
      allocation->offset = donor->offset;
      donor->size = 0;
    } else {
      allocation->offset = free.take(allocation->size);
    }
    by_death.emplace(allocation->last_step, allocation);
  }
  return free.end();
}

}  // namespace ortmlx::steps
