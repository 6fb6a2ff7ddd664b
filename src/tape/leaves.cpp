#include "tape/leaves.h"

#include <cstring>
#include <limits>

#include "core/mlx_thread.h"

namespace ortmlx {
namespace {

class Placeholder final : public OwnPrimitive {
 public:
  const char* name() const override { return "Placeholder"; }
  bool is_equivalent(const mx::Primitive&) const override { return true; }
};

class Constant final : public OwnPrimitive {
 public:
  explicit Constant(WeightPtr weight) : weight_(std::move(weight)) {}
  const char* name() const override { return "Constant"; }
  const WeightPtr& weight() const { return weight_; }

  // Small constants are made anew for each plan, so they are compared by content.
  bool is_equivalent(const mx::Primitive& other) const override {
    constexpr size_t kLargestCompared = 4096;
    Weight& theirs = *static_cast<const Constant&>(other).weight_;
    return &theirs == weight_.get() || (theirs.size() == weight_->size() && theirs.size() <= kLargestCompared &&
                                        std::memcmp(theirs.bytes().get(), weight_->bytes().get(), theirs.size()) == 0);
  }

 private:
  WeightPtr weight_;
};

array extreme(mx::Dtype dtype, bool greatest) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return with_host_type(type_of(dtype), [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      return scalar(greatest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min(), dtype);
    } else {
      return scalar(greatest ? kInfinity : -kInfinity, dtype);
    }
  });
}

}  // namespace

array placeholder(Shape shape, Type type) {
  return {std::move(shape), dtype_of(type), std::make_shared<Placeholder>(), {}};
}

array detached(const array& node) {
  Arrays inputs;
  for (const array& input : node.inputs()) inputs.push_back(placeholder(input.shape(), type_of(input)));
  return reapply(node, inputs, mx::default_stream(mx::Device::cpu))[0];
}

array constant(WeightPtr weight) {
  const Weight& held = *weight;
  return {held.shape(), dtype_of(held.type()), std::make_shared<Constant>(std::move(weight)), {}};
}

array constant(std::span<const int64_t> values, Shape shape) {
  return constant(std::make_shared<Weight>(Type::i64, std::move(shape), values.data()));
}

array lowest(mx::Dtype dtype) { return extreme(dtype, false); }

array highest(mx::Dtype dtype) { return extreme(dtype, true); }

void replace_with_constant(array node, WeightPtr weight) {
  node.primitive_ptr() = std::make_shared<Constant>(std::move(weight));
  node.inputs().clear();
  node.set_status(array::Status::unscheduled);
}

WeightPtr weight_of(const array& node) {
  return is(node, "Constant") ? static_cast<const Constant&>(node.primitive()).weight() : nullptr;
}

bool is_reshape(const array& node) {
  return is(node, "Reshape") || is(node, "Flatten") || is(node, "Unflatten") || is(node, "Squeeze") ||
         is(node, "ExpandDims");
}

bool is_view(const array& node) {
  return node.inputs().size() == 1 && (is(node, "Broadcast") || is(node, "Transpose") || is(node, "Slice") ||
                                       is(node, "Full") || is(node, "AsStrided") || is_reshape(node));
}

WeightPtr viewed_weight(const array& node) {
  const array* source = &node;
  while (is_view(*source)) source = source->inputs().data();
  return weight_of(*source);
}

std::optional<double> scalar_value(const array& node) {
  const WeightPtr weight = viewed_weight(node);
  if (!weight || weight->count() != 1) return std::nullopt;
  return weight->numbers()[0];
}

}  // namespace ortmlx
