// A run of nodes whose shapes all follow from its signature, and so can be traced as one tape.
#pragma once

#include <atomic>
#include <set>

#include "graph/graph.h"
#include "ops/registry.h"
#include "runtime/folder.h"
#include "tape/origins.h"

namespace ortmlx {

// Counts up from a node's seed, giving each of its runs a key of its own for random numbers.
using KeySource = std::shared_ptr<std::atomic<uint64_t>>;

// A node with its operator.
struct Member {
  Member(const Graph& graph, const Node& node, bool owns_caches);

  // The inputs that must be known while planning.
  std::span<const size_t> host_indices() const;
  std::vector<ValueId> host_inputs() const;

  // What the host reads in order to pass its caches by reference.
  std::array<ValueId, 2> lengths() const {
    return {node->inputs[caches->last_rows], node->inputs[caches->total_length]};
  }

  const Node* node;
  ops::Operator op;
  std::string label;
  int form = -1;   // If it is known while planning: a number that it shares with nodes that differ only in inputs.
  KeySource keys;  // Null unless it draws random numbers.
  const ops::CachePorts* caches = nullptr;  // Null unless they are passed by reference.
};

struct Segment {
  struct Input {
    ValueId value;
    bool steers_shapes;    // Its elements are part of the signature.
    bool is_past = false;  // It is passed by reference.
  };

  std::vector<Member> members;
  std::vector<Input> inputs;
  std::vector<KeySource> keys;
  std::vector<Member> cache_owners;
  std::vector<ValueId> outputs;

  // Of `members`, which are in order, those that the outputs need. The `steering` values steer shapes in any case.
  static Segment computing(std::vector<ValueId> outputs, const Graph& graph, std::vector<Member> members,
                           std::set<ValueId> steering = {});

  // Lowers the nodes. `arguments` has one for each input, a constant if it steers shapes and else a
  // placeholder, then a placeholder for each key, and last one for the table of caches, if there are any.
  Arrays trace(const Graph& graph, const Arrays& arguments, Folder& folder, Origins* origins) const;
};

}  // namespace ortmlx
