// Fuses connected elementwise nodes and turns each group into one program.
#pragma once

#include "backend/steps/builder.h"

namespace ortmlx::steps {

class ElementwiseGroups {
 public:
  static bool accepts(const array& node);

  explicit ElementwiseGroups(const Tape& tape);

  bool contains(const array& node) const { return roots_.contains(node.id()); }

  // Emits the group's step when `node` is its last member; the other members need no memory.
  void schedule(Builder& builder, const array& node) const;

 private:
  NodeMap<uintptr_t> roots_;  // For each elementwise node, its group's last member.
};

}  // namespace ortmlx::steps
