// A traced MLX graph in execution order: what passes rewrite and back ends run.
#pragma once

#include <functional>

#include "core/mlx.h"

namespace ortmlx {

class Origins;

class Tape {
 public:
  // A replacement for a node, with the same shape and type, or nothing.
  using Rule = std::function<std::optional<array>(const array&)>;

  // `inputs` are the placeholders that `outputs` may depend on.
  Tape(Arrays inputs, Arrays outputs, Origins* origins = nullptr);

  const Origins* origins() const { return origins_; }

  const Arrays& inputs() const { return inputs_; }
  const Arrays& outputs() const { return outputs_; }

  // Every node after its inputs, leaves included. One output stands for a primitive with several.
  const Arrays& nodes() const { return nodes_; }

  bool contains(const array& node) const { return uses_.contains(node.id()); }

  // How many operands and outputs name `node`. A node made by the current rewrite has one use.
  int uses(const array& node) const;

  // Offers each node to `rule` in order, its inputs already rewritten. Returns whether any was replaced.
  bool rewrite(const Rule& rule);

  // Finds the order again after nodes were changed in place.
  void sort();

 private:
  Arrays inputs_;
  Arrays outputs_;
  Origins* origins_;
  Arrays nodes_;
  NodeMap<int> uses_;
};

}  // namespace ortmlx
