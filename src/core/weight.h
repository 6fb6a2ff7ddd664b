// A constant tensor, and the forms that back ends prepare from it once for all plans.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "core/bytes.h"
#include "core/mlx.h"

namespace ortmlx {

// Only the MLX thread may call the members that are not const.
class Weight {
 public:
  // Copies `data`, or leaves the contents to be written through bytes() if it is null.
  Weight(Type type, Shape shape, const void* data = nullptr);
  // Shares memory that nobody will write to again.
  Weight(Type type, Shape shape, Bytes bytes);

  Type type() const { return type_; }
  const Shape& shape() const { return shape_; }
  int64_t count() const { return count_; }
  size_t size() const { return count_ * size_of(type_); }

  // The elements in row-major order. They stay valid for as long as the result is held.
  Bytes bytes();

  std::vector<int64_t> integers();
  std::vector<double> numbers();

  // Lets go of the row-major copy of a large weight, which `restore` can write again from another
  // form. That is how a weight comes to be held once.
  void release(std::function<void(std::byte*)> restore);

  // The form stored under `key`, which `make` returns as a shared pointer on first use.
  template <class Make>
  auto form(const std::string& key, Make make) {
    using Pointer = decltype(make());
    if (!forms_.contains(key)) forms_.emplace(key, make());
    return std::static_pointer_cast<typename Pointer::element_type>(forms_.at(key));
  }

  // The same for a form of some of the elements, which lasts only while someone else holds it.
  std::shared_ptr<Weight> part(const std::string& key, const std::function<std::shared_ptr<Weight>()>& make);

 private:
  Type type_;
  Shape shape_;
  int64_t count_;
  Bytes held_;
  std::weak_ptr<std::byte> lent_;
  std::function<void(std::byte*)> restore_;
  std::unordered_map<std::string, std::shared_ptr<void>> forms_;
  std::unordered_map<std::string, std::weak_ptr<Weight>> parts_;
};

using WeightPtr = std::shared_ptr<Weight>;

// Calls `f` with a value of the host type that stores `type`.
template <class F>
decltype(auto) with_host_type(Type type, F f) {
  switch (type) {
    case Type::boolean: return f(bool{});
    case Type::u8: return f(uint8_t{});
    case Type::i8: return f(int8_t{});
    case Type::u16: return f(uint16_t{});
    case Type::i16: return f(int16_t{});
    case Type::u32: return f(uint32_t{});
    case Type::i32: return f(int32_t{});
    case Type::u64: return f(uint64_t{});
    case Type::i64: return f(int64_t{});
    case Type::f16: return f(mx::float16_t{});
    case Type::bf16: return f(mx::bfloat16_t{});
    case Type::f32: return f(float{});
    case Type::f64: return f(double{});
    default: reject("type ", name_of(type), " is not supported");
  }
}

}  // namespace ortmlx
