// Cuts a graph into segments, each traced as one tape, and the host steps between them.
#pragma once

#include "runtime/segment.h"

namespace ortmlx {

// The host steps run first.
struct Stage {
  std::vector<Member> host_steps;
  Segment segment;
  std::vector<ValueId> last_read;  // Values that nothing after this stage needs.
};

// A new stage begins wherever a shape or a host step depends on computed data. Most models are one stage.
std::vector<Stage> cut_into_stages(const Graph& graph, bool passes_caches_by_reference);

}  // namespace ortmlx
