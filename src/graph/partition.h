// Grouping of the claimed nodes into as few fused nodes as their dependencies allow.
#pragma once

#include "graph/graph.h"

namespace ortmlx {

// Groups of node indices. Contracting them all leaves the graph without cycles. A fused node can
// exchange only tensors, so nodes that would pass it a sequence or an optional are declined after all.
std::vector<std::vector<int>> partition(const Graph& graph, std::vector<bool> claimed,
                                        const std::function<void(const Node&, const std::string& reason)>& decline);

}  // namespace ortmlx
