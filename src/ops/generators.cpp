// Operators that make a tensor from a shape or a few numbers. ONNX Runtime turns Constant nodes into
// initializers before a provider sees them.
#include <cmath>

#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

int range_length(long double start, long double limit, long double delta) {
  const long double length = std::max(std::ceil((limit - start) / delta), 0.0L);
  if (delta == 0 || !(length <= INT32_MAX)) {
    reject("there is no range from ", start, " to ", limit, " in steps of ", delta, " with under 2^31 elements");
  }
  return static_cast<int>(length);
}

array range(const Inputs& in) {
  const auto exact = [&](size_t index) {
    if (is_float(type_of(in[0]))) return static_cast<long double>(in.number(index));
    return static_cast<long double>(in.integer(index));
  };
  const auto wide = [&](size_t index) { return widened(mx::reshape(in[index], {})); };
  // A float quotient is rounded before the ceiling, as it is for everyone who computes it in the type.
  const int length = is_single_or_half(type_of(in[0])) && exact(2) != 0
                         ? range_length(0, static_cast<float>(exact(1) - exact(0)) / static_cast<float>(exact(2)), 1)
                         : range_length(exact(0), exact(1), exact(2));
  const array steps = mx::astype(mx::arange(length, mx::int64), wide(0).dtype());
  return mx::astype(wide(0) + steps * wide(2), in[0].dtype());
}

}  // namespace

void declare_generators(Registry& op) {
  op("ConstantOfShape").narrow_types().host_inputs({0}).build([](const Node& node) {
    return [value = node.find<WeightPtr>("value")](const Inputs& in) {
      const array element = value ? mx::reshape(constant(*value), {}) : scalar(0, mx::float32);
      return mx::broadcast_to(element, to_shape(in.integers(0)));
    };
  });
  op("Range").host_inputs({0, 1, 2}).lower(range);
  op("EyeLike").shapes_only().build([](const Node& node) {
    return [type = node.find<int64_t>("dtype"), offset = node.integer("k", 0)](const Inputs& in) {
      const array& x = in[0];
      if (x.ndim() != 2) reject("the input must be a matrix");
      const array diagonal = positions(x.shape(1)) - positions(x.shape(0), 1);
      return mx::astype(diagonal == scalar(offset, mx::int64), type ? dtype_of(static_cast<Type>(*type)) : x.dtype());
    };
  });
}

}  // namespace ortmlx::ops
