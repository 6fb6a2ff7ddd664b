// Operations that MLX lacks. Each is a struct of parameters with a name and a definition in plain MLX.
// CachedAttention, which only the tuned back ends run, is not one of these.
#pragma once

#include "core/mlx.h"
#include "tape/leaves.h"
#include "tape/tape.h"

namespace ortmlx::fused {

class Operation : public OwnPrimitive {
 public:
  virtual array define(const Arrays& inputs) const = 0;
};

template <class Spec>
class OperationOf final : public Operation {
 public:
  explicit OperationOf(Spec spec) : spec_(std::move(spec)) {}
  const Spec& spec() const { return spec_; }
  const char* name() const override { return Spec::kName; }
  array define(const Arrays& inputs) const override { return spec_.define(inputs); }
  bool is_equivalent(const mx::Primitive& other) const override {
    return spec_ == static_cast<const OperationOf&>(other).spec_;
  }

 private:
  Spec spec_;
};

// The result has the type of the first input, unless another is given.
template <class Spec>
array make(Spec spec, Shape shape, Arrays inputs, std::optional<mx::Dtype> given = std::nullopt) {
  const mx::Dtype dtype = given.value_or(inputs[0].dtype());
  return {std::move(shape), dtype, std::make_shared<OperationOf<Spec>>(std::move(spec)), std::move(inputs)};
}

// The parameters of `node` if it is a Spec, else null.
template <class Spec>
const Spec* as(const array& node) {
  return is(node, Spec::kName) ? &static_cast<const OperationOf<Spec>&>(node.primitive()).spec() : nullptr;
}

// Replaces every fused operation that `keep` does not want with its definition.
void expand(Tape& tape, const std::function<bool(const array&)>& keep);

}  // namespace ortmlx::fused
