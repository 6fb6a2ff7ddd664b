#include "runtime/segment.h"

#include <random>

namespace ortmlx {
namespace {

KeySource seeded_keys(const Node& node) {
  const auto seed = node.attributes.find("seed");
  std::mt19937_64 generator(std::random_device{}());
  if (seed != node.attributes.end()) {
    const float* number = std::get_if<float>(&seed->second);
    generator.seed(number != nullptr ? std::bit_cast<uint32_t>(*number) : node.get<int64_t>("seed"));
  }
  return std::make_shared<std::atomic<uint64_t>>(generator());
}

Arrays lower(const Member& member, const ops::Inputs& inputs, Folder& folder) {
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

Member::Member(const Graph& graph, const Node& node) : node(&node), op(ops::resolve(graph, node)), label(node.label()) {
  if (op.declaration->draws != nullptr && op.declaration->draws(node)) keys = seeded_keys(node);
}

Arrays Segment::trace(const Graph& graph, const Arrays& arguments, Folder& folder) const {
  std::vector<ops::Value> values(graph.values.size());
  auto argument = arguments.begin();
  for (const Input& input : inputs) values[input.value] = *argument++;
  for (const Member& member : members) {
    std::vector<ops::Value> operands;
    operands.reserve(member.node->inputs.size());
    for (const ValueId input : member.node->inputs) {
      if (input != kAbsent && !values[input]) values[input] = constant(graph.values[input].weight);
      operands.push_back(input == kAbsent ? std::nullopt : values[input]);
    }
    const ops::Value key = member.keys ? ops::Value(*argument++) : std::nullopt;
    const Arrays results = lower(member, {std::move(operands), member.label, key}, folder);
    for (size_t i = 0; i < member.node->outputs.size(); ++i) {
      if (!member.node->has_output(i)) continue;
      const ValueInfo& output = graph.values[member.node->outputs[i]];
      if (i >= results.size() || type_of(results[i]) != carrier_of(output.type)) {
        fail(member.label, ": output ", i, " is not of the declared type ", name_of(output.type));
      }
      values[member.node->outputs[i]] = results[i];
    }
  }
  Arrays results;
  for (const ValueId output : outputs) results.push_back(values[output].value());
  return results;
}

}  // namespace ortmlx
