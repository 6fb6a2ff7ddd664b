#include "core/weight.h"

#include <cstring>

namespace ortmlx {
namespace {

// Planning reads small constants again and again, so they always stay on the host.
constexpr size_t kSmallestReleased = size_t{64} << 10;

template <class To>
std::vector<To> elements(Weight& weight) {
  const Bytes bytes = weight.bytes();
  return with_host_type(weight.type(), [&]<class T>(T) {
    const auto* first = reinterpret_cast<const T*>(bytes.get());
    return std::vector<To>(first, first + weight.count());
  });
}

}  // namespace

Weight::Weight(Type type, Shape shape, const void* data)
    : type_(type),
      shape_(std::move(shape)),
      count_(element_count(shape_)),
      held_(allocate_bytes(size())),
      lent_(held_) {
  if (data != nullptr) std::memcpy(held_.get(), data, size());
}

Weight::Weight(Type type, Shape shape, Bytes bytes)
    : type_(type), shape_(std::move(shape)), count_(element_count(shape_)), held_(std::move(bytes)), lent_(held_) {}

Bytes Weight::bytes() {
  Bytes bytes = lent_.lock();
  if (!bytes) {
    bytes = allocate_bytes(size());
    restore_(bytes.get());
    lent_ = bytes;
  }
  return bytes;
}

std::vector<int64_t> Weight::integers() { return elements<int64_t>(*this); }

std::vector<double> Weight::numbers() { return elements<double>(*this); }

WeightPtr Weight::part(const std::string& key, const std::function<WeightPtr()>& make) {
  if (WeightPtr known = parts_[key].lock()) return known;
  std::erase_if(parts_, [](const auto& entry) { return entry.second.expired(); });
  WeightPtr made = make();
  parts_.emplace(key, made);
  return made;
}

void Weight::release(std::function<void(std::byte*)> restore) {
  if (size() < kSmallestReleased || restore_) return;
  restore_ = std::move(restore);
  held_.reset();
}

}  // namespace ortmlx
