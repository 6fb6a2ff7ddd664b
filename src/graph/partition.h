// Grouping of the claimed nodes into as few fused nodes as their dependencies allow.
#pragma once

#include "graph/graph.h"

namespace ortmlx {

// Groups of node indices. Contracting them all leaves the graph without cycles.
std::vector<std::vector<int>> partition(const Graph& graph, const std::vector<bool>& claimed);

}  // namespace ortmlx
