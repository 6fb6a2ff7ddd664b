#include "runtime/segment.h"

#include <set>

namespace ortmlx {
namespace {

template <class Visit>
void for_each_present(const std::vector<ValueId>& values, Visit visit) {
  for (const ValueId value : values) {
    if (value != kAbsent) visit(value);
  }
}

std::vector<ValueId> host_inputs_of(const Segment::Member& member) {
  std::vector<ValueId> values;
  for (const size_t index : member.op.declaration->host_indices) {
    if (index < member.node->inputs.size()) values.push_back(member.node->inputs[index]);
  }
  return values;
}

// Puts each node into the earliest segment in which all its host inputs are known.
std::vector<Segment> assign_nodes(const Graph& graph) {
  struct Timing {
    size_t computed = 0;  // The segment that makes the value.
    size_t known = 0;     // The first segment that can read it while planning.
    bool from_shapes = true;
  };
  std::vector<Timing> timings(graph.values.size());
  for (const ValueId input : graph.inputs) timings[input].from_shapes = false;

  std::vector<Segment> segments;
  for (const Node& node : graph.nodes) {
    Segment::Member member{&node, ops::resolve(graph, node), node.label()};
    Timing timing;
    for_each_present(node.inputs, [&](ValueId input) {
      timing.computed = std::max(timing.computed, timings[input].computed);
      timing.from_shapes &= timings[input].from_shapes || !member.op.declaration->reads_data;
    });
    for_each_present(host_inputs_of(member),
                     [&](ValueId input) { timing.computed = std::max(timing.computed, timings[input].known); });
    timing.known = timing.computed + (timing.from_shapes ? 0 : 1);
    for_each_present(node.outputs, [&](ValueId output) { timings[output] = timing; });
    if (segments.size() <= timing.computed) segments.resize(timing.computed + 1);
    segments[timing.computed].members.push_back(std::move(member));
  }
  return segments;
}

// Finds a segment's inputs and outputs. `wanted` holds the values that later segments or the caller need.
void connect(const Graph& graph, Segment& segment, std::set<ValueId>& wanted) {
  std::set<ValueId> read;
  std::set<ValueId> steering;
  for (auto member = segment.members.rbegin(); member != segment.members.rend(); ++member) {
    bool steers = false;
    for_each_present(member->node->outputs, [&](ValueId output) {
      if (wanted.erase(output) > 0) segment.outputs.push_back(output);
      read.erase(output);
      steers |= steering.contains(output);
    });
    for_each_present(member->node->inputs, [&](ValueId input) {
      if (!graph.values[input].weight) read.insert(input);
      if (steers && member->op.declaration->reads_data) steering.insert(input);
    });
    for_each_present(host_inputs_of(*member), [&](ValueId input) { steering.insert(input); });
  }
  for (const ValueId input : read) segment.inputs.push_back({input, steering.contains(input)});
  wanted.merge(read);
}

Arrays lower(const Segment::Member& member, std::vector<ops::Value> operands, Folder& folder) {
  const ops::Inputs inputs(std::move(operands), member.label);
  for (const size_t index : member.op.declaration->host_indices) {
    if (inputs.has(index)) folder.fold(inputs[index]);
  }
  try {
    Arrays results = member.op.lowering(inputs).arrays;
    for (const array& result : results) element_count(result.shape());
    return results;
  } catch (const std::exception& error) {
    reject(member.label, " with inputs ", inputs.describe(), ": ", error.what());
  }
}

}  // namespace

std::vector<Segment> cut_into_segments(const Graph& graph) {
  std::vector<Segment> segments = assign_nodes(graph);
  std::set<ValueId> wanted(graph.outputs.begin(), graph.outputs.end());
  for (auto segment = segments.rbegin(); segment != segments.rend(); ++segment) connect(graph, *segment, wanted);
  return segments;
}

Arrays Segment::trace(const Graph& graph, const Arrays& arguments, Folder& folder) const {
  std::vector<ops::Value> values(graph.values.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[inputs[i].value] = arguments[i];
  for (const Member& member : members) {
    std::vector<ops::Value> operands;
    for (const ValueId input : member.node->inputs) {
      if (input != kAbsent && !values[input]) values[input] = constant(graph.values[input].weight);
      operands.push_back(input == kAbsent ? std::nullopt : values[input]);
    }
    const Arrays results = lower(member, std::move(operands), folder);
    for (size_t i = 0; i < member.node->outputs.size(); ++i) {
      if (!member.node->has_output(i)) continue;
      const ValueId output = member.node->outputs[i];
      if (i >= results.size() || type_of(results[i]) != graph.values[output].type) {
        fail(member.label, ": output ", i, " is not of the declared type ", name_of(graph.values[output].type));
      }
      values[output] = results[i];
    }
  }
  Arrays results;
  for (const ValueId output : outputs) results.push_back(values[output].value());
  return results;
}

}  // namespace ortmlx
