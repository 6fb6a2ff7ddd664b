// A run of nodes whose shapes all follow from its signature, and so can be traced as one tape.
#pragma once

#include "graph/graph.h"
#include "ops/registry.h"
#include "runtime/folder.h"

namespace ortmlx {

struct Segment {
  struct Member {
    const Node* node;
    ops::Operator op;
    std::string label;
  };
  struct Input {
    ValueId value;
    bool steers_shapes;  // Its elements are part of the signature.
  };

  std::vector<Member> members;
  std::vector<Input> inputs;
  std::vector<ValueId> outputs;

  // Lowers the nodes on `arguments`, one for each input: a constant if it steers shapes, else a placeholder.
  Arrays trace(const Graph& graph, const Arrays& arguments, Folder& folder) const;
};

// Cuts a graph wherever a shape depends on computed data. Most models are one segment.
std::vector<Segment> cut_into_segments(const Graph& graph);

}  // namespace ortmlx
