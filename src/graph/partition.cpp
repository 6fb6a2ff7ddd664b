#include "graph/partition.h"

namespace ortmlx {

// Every node gets a stage. Stages never fall along an edge and rise on each edge from a declined node to
// a claimed one, so no path can leave the claimed nodes of a stage and come back to them.
std::vector<std::vector<int>> partition(const Graph& graph, const std::vector<bool>& claimed) {
  const int count = static_cast<int>(graph.nodes.size());
  std::vector<int> producer(graph.values.size(), -1);
  std::vector<std::vector<int>> readers(count);
  std::vector<int> stage(count, 0);
  int last_stage = 0;
  for (int index = 0; index < count; ++index) {
    const Node& node = graph.nodes[index];
    for (const auto* list : {&node.inputs, &node.implicit_inputs}) {
      for (const ValueId input : *list) {
        const int source = input == kAbsent ? -1 : producer[input];
        if (source < 0) continue;
        readers[source].push_back(index);
        stage[index] = std::max(stage[index], stage[source] + (claimed[index] && !claimed[source] ? 1 : 0));
      }
    }
    for (const ValueId output : node.outputs) {
      if (output != kAbsent) producer[output] = index;
    }
    last_stage = std::max(last_stage, stage[index]);
  }

  // Claimed nodes then wait as long as their readers allow, which empties stages that nothing forces.
  std::vector<std::vector<int>> groups(last_stage + 1);
  for (int index = count - 1; index >= 0; --index) {
    if (!claimed[index]) continue;
    stage[index] = last_stage;
    for (const int reader : readers[index]) stage[index] = std::min(stage[index], stage[reader]);
    groups[stage[index]].push_back(index);
  }
  for (auto& group : groups) std::ranges::reverse(group);
  std::erase_if(groups, [](const auto& group) { return group.empty(); });
  return groups;
}

}  // namespace ortmlx
