// A run of nodes whose shapes all follow from its signature, and so can be traced as one tape.
#pragma once

#include <atomic>

#include "graph/graph.h"
#include "ops/registry.h"
#include "runtime/folder.h"

namespace ortmlx {

// Counts up from a node's seed, giving each of its runs a key of its own for random numbers.
using KeySource = std::shared_ptr<std::atomic<uint64_t>>;

// A node with its operator.
struct Member {
  Member(const Graph& graph, const Node& node);

  const Node* node;
  ops::Operator op;
  std::string label;
  KeySource keys;  // Null unless it draws random numbers.
};

struct Segment {
  struct Input {
    ValueId value;
    bool steers_shapes;  // Its elements are part of the signature.
  };

  std::vector<Member> members;
  std::vector<Input> inputs;
  std::vector<KeySource> keys;
  std::vector<ValueId> outputs;

  // Lowers the nodes. `arguments` has one for each input, a constant if it steers shapes and else a
  // placeholder, and then a placeholder for each key.
  Arrays trace(const Graph& graph, const Arrays& arguments, Folder& folder) const;
};

}  // namespace ortmlx
