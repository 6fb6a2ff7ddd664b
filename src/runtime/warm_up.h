// Runs a partition on made-up inputs, so that its first real runs are as fast as later ones.
#pragma once

#include "runtime/graph_runner.h"

namespace ortmlx {

// Does nothing unless `shapes` has every input of the graph.
void warm_up(const GraphRunner& runner, const Options::InputShapes& shapes, int runs);

}  // namespace ortmlx
