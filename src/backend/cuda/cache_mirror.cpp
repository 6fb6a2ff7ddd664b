#include "backend/cuda/cache_mirror.h"

namespace ortmlx::cuda {

std::pair<size_t, size_t> CacheMirror::lay_out(std::span<const Cache> caches) {
  size_t pinned = 0;
  size_t device = 0;
  table_.assign(caches.begin(), caches.end());
  for (Cache& cache : table_) {
    const auto take = [&](std::byte* memory, size_t& used, int rows) {
      const size_t offset = std::exchange(used, used + round_up<size_t>(cache.bytes(cache.all_heads() * rows), 256));
      return memory == nullptr ? nullptr : memory + offset;
    };
    const auto is_askew = [](const std::byte* start) { return reinterpret_cast<uintptr_t>(start) % 16 != 0; };
    if ((cache.past_on_device && is_askew(cache.past)) || (cache.present_on_device && is_askew(cache.present))) {
      reject("a cache on the GPU must start at a multiple of 16 bytes");
    }
    int kept = 0;
    for (int64_t head = 0; head < cache.all_heads(); head += cache.heads) kept = std::max(kept, cache.kept(head));
    if (!cache.past_on_device) {
      cache.past_capacity = kept;
      cache.past = take(pinned_.get(), pinned, kept);
    }
    if (!cache.present_on_device) {
      cache.present_capacity = kept + cache.added;
      cache.present = take(device_.get(), device, cache.present_capacity);
      cache.echo = take(pinned_.get(), pinned, cache.added);
    }
  }
  return {pinned, device};
}

const Cache* CacheMirror::send(std::span<const Cache> caches, const Threads& threads) {
  const auto [pinned, device] = lay_out(caches);
  if (pinned == 0) return table_.data();
  if (pinned > pinned_size_ || device > device_size_) {
    *this = {};
    pinned_ = allocate_pinned(2 * pinned);
    device_ = allocate_on_device(2 * device);
    pinned_size_ = 2 * pinned;
    device_size_ = 2 * device;
    lay_out(caches);
  }
  threads.for_each(caches.size(), [&](size_t i) {
    const Cache& cache = caches[i];
    for (int64_t head = 0; !cache.past_on_device && head < cache.all_heads(); ++head) {
      std::copy_n(cache.past + cache.bytes(head * cache.past_capacity), cache.bytes(cache.kept(head)),
                  const_cast<std::byte*>(table_[i].past) + cache.bytes(head * table_[i].past_capacity));
    }
  });
  return table_.data();
}

void CacheMirror::receive(std::span<const Cache> caches, const Threads& threads) const {
  if (std::ranges::all_of(caches, &Cache::present_on_device)) return;
  threads.for_each(caches.size(), [&](size_t i) {
    const Cache& cache = caches[i];
    for (int64_t head = 0; !cache.present_on_device && head < cache.all_heads(); ++head) {
      std::copy_n(table_[i].echo + cache.bytes(head * cache.added), cache.bytes(cache.added), cache.carry_over(head));
    }
  });
}

}  // namespace ortmlx::cuda
