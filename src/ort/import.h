// Copies ONNX Runtime's graphs, which die when its callbacks return, into ours.
#pragma once

#include "graph/graph.h"
#include "ort/api.h"

namespace ortmlx::ort {

// Nodes and types alone, which is enough to decide what to claim.
Graph import_structure(std::span<const Ort::ConstNode> nodes, const std::vector<Ort::ConstValueInfo>& outputs);

// With weights, and with inputs and outputs in the order of the fused node's.
Graph import_partition(Ort::ConstGraph graph, Ort::ConstNode fused_node);

}  // namespace ortmlx::ort
