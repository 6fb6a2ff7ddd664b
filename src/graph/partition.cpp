#include "graph/partition.h"

namespace ortmlx {
namespace {

using Groups = std::vector<std::vector<int>>;

// Every node gets a stage. Stages never fall along an edge and rise on each edge from a declined node to
// a claimed one, so no path can leave the claimed nodes of a stage and come back to them.
Groups group(const Graph& graph, const std::vector<bool>& claimed) {
  const int count = static_cast<int>(graph.nodes.size());
  std::vector<int> producer(graph.values.size(), -1);
  std::vector<std::vector<int>> readers(count);
  std::vector<int> stage(count, 0);
  int last_stage = 0;
  for (int index = 0; index < count; ++index) {
    const Node& node = graph.nodes[index];
    for (const ValueId input : node.values_read()) {
      const int source = producer[input];
      if (source < 0) continue;
      readers[source].push_back(index);
      stage[index] = std::max(stage[index], stage[source] + (claimed[index] && !claimed[source] ? 1 : 0));
    }
    for (const ValueId output : node.outputs) {
      if (output != kAbsent) producer[output] = index;
    }
    last_stage = std::max(last_stage, stage[index]);
  }

  // Claimed nodes then wait as long as their readers allow, which empties stages that nothing forces.
  Groups groups(last_stage + 1);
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

// Calls `use` with each container that a node reads or writes.
template <class Use>
void for_each_container(const Graph& graph, const Node& node, Use use) {
  for (const auto* list : {&node.inputs, &node.implicit_inputs, &node.outputs}) {
    for (const ValueId value : *list) {
      if (value != kAbsent && graph.values[value].is_container) use(value, list == &node.outputs);
    }
  }
}

// Which values are containers that some node or the caller touches from outside the group that makes them.
std::vector<bool> escaping_containers(const Graph& graph, const Groups& groups) {
  constexpr int kOutside = -1;
  std::vector<int> group_of(graph.nodes.size(), kOutside);
  for (size_t index = 0; index < groups.size(); ++index) {
    for (const int node : groups[index]) group_of[node] = static_cast<int>(index);
  }
  std::vector<int> home(graph.values.size(), kOutside);
  std::vector<bool> escapes(graph.values.size());
  for (const ValueId output : graph.outputs) escapes[output] = true;
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    for_each_container(graph, graph.nodes[node], [&](ValueId value, bool is_output) {
      if (is_output) home[value] = group_of[node];
      if (home[value] != group_of[node]) escapes[value] = true;
    });
  }
  return escapes;
}

}  // namespace

Groups partition(const Graph& graph, std::vector<bool> claimed,
                 const std::function<void(const Node&, const std::string& reason)>& decline) {
  while (true) {
    Groups groups = group(graph, claimed);
    const std::vector<bool> escapes = escaping_containers(graph, groups);
    bool is_settled = true;
    for (size_t node = 0; node < graph.nodes.size(); ++node) {
      for_each_container(graph, graph.nodes[node], [&](ValueId value, bool) {
        if (!claimed[node] || !escapes[value]) return;
        claimed[node] = is_settled = false;
        decline(graph.nodes[node],
                text("'", graph.values[value].name, "' is not a tensor, and is used outside the partition"));
      });
    }
    if (is_settled) return groups;
  }
}

}  // namespace ortmlx
