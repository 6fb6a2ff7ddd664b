#include "fused/check.h"

namespace ortmlx::fused {

array Check::valid(const array& x) const {
  if (kind == Kind::nonzero) return x != scalar_like(0, x);
  return x >= scalar_like(kind == Kind::index ? -size : 0, x) && x < scalar_like(size, x);
}

std::string Check::message(int64_t value) const {
  if (kind == Kind::nonzero) return subject;
  return text(subject, ": index ", value, " is out of range for an axis of size ", size);
}

array Check::define(const Arrays& inputs) const {
  const array& x = inputs[0];
  return mx::where(valid(x), x, scalar_like(kind == Kind::nonzero ? 1 : 0, x));
}

array checked_indices(const array& indices, int size, const std::string& node, Check::Kind kind) {
  if (size == 0 && indices.size() > 0) reject("every index is out of range for an axis of size 0");
  return make(Check{kind, size, node}, indices.shape(), {mx::astype(indices, mx::int64)});
}

array checked_nonzero(const array& x, const std::string& message) {
  return make(Check{Check::Kind::nonzero, 0, message}, x.shape(), {x});
}

array checked_divisor(const array& divisor, const std::string& node) {
  return checked_nonzero(divisor, node + ": integer division by zero");
}

}  // namespace ortmlx::fused
