// The leaves of a traced graph. Neither kind has memory in MLX: back ends decide where data lives.
#pragma once

#include "core/host_value.h"
#include "core/mlx.h"
#include "core/weight.h"

namespace ortmlx {

// A primitive of ours, which MLX itself never evaluates.
class OwnPrimitive : public mx::UnaryPrimitive {
 public:
  OwnPrimitive() : mx::UnaryPrimitive(mx::default_stream(mx::Device::cpu)) {}
  using mx::UnaryPrimitive::eval_cpu;
  using mx::UnaryPrimitive::eval_gpu;
  void eval_cpu(const Arrays&, array&) final { fail(name(), " reached MLX without being expanded"); }
  void eval_gpu(const Arrays& inputs, array& output) final { eval_cpu(inputs, output); }
};

// Stands for a tensor that arrives with each run.
array placeholder(Shape shape, Type type);

// `node`'s primitive applied to placeholders, which keeps none of the graph before it alive.
array detached(const array& node);

array constant(WeightPtr weight);
array constant(std::span<const int64_t> values, Shape shape);
inline array constant(std::span<const int64_t> values) { return constant(values, {static_cast<int>(values.size())}); }

// Converts `values` to the type.
template <class Values>
array table(const Values& values, Shape shape, mx::Dtype dtype) {
  HostTensor tensor = HostTensor::of(type_of(dtype), std::move(shape), values);
  return constant(std::make_shared<Weight>(tensor.type, tensor.shape, std::move(tensor.bytes)));
}

template <class Values>
array table(const Values& values, mx::Dtype dtype) {
  return table(values, {to_size(std::ssize(values))}, dtype);
}

// MLX's own literals carry a type that would widen half-precision operands.
template <class Number>
array scalar(Number value, mx::Dtype dtype) {
  const Type type = type_of(dtype);
  return with_host_type(type, [&]<class T>(T) {
    const auto converted = static_cast<T>(value);
    return constant(std::make_shared<Weight>(type, Shape{}, &converted));
  });
}

template <class Number>
array scalar_like(Number value, const array& like) {
  return scalar(value, like.dtype());
}

template <class Number>
array filled(const Shape& shape, Number value, mx::Dtype dtype) {
  return mx::broadcast_to(scalar(value, dtype), shape);
}

// The least and greatest values of a type: infinities for floats.
array lowest(mx::Dtype dtype);
array highest(mx::Dtype dtype);

// Turns `node` into a constant for everyone who holds it.
void replace_with_constant(array node, WeightPtr weight);

// The weight of a constant, else null.
WeightPtr weight_of(const array& node);

// True for the primitives that only change how their input is laid out.
bool is_view(const array& node);
bool is_reshape(const array& node);

// The constant that `node` is a view of, else null.
WeightPtr viewed_weight(const array& node);

// The value of a node that repeats one constant element.
std::optional<double> scalar_value(const array& node);

}  // namespace ortmlx
