#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

using Index = std::multimap<std::pair<std::string, std::string>, Declaration>;

const Index& declarations() {
  static const Index index = [] {
    Registry registry;
    for (const auto declare : {declare_activations, declare_arithmetic, declare_convolutions, declare_generators,
                               declare_indexing, declare_normalizations, declare_pooling, declare_products,
                               declare_reductions, declare_shapes, declare_slicing}) {
      declare(registry);
    }
    Index sorted;
    for (const Declaration& entry : registry.declarations()) sorted.emplace(std::pair(entry.domain, entry.name), entry);
    return sorted;
  }();
  return index;
}

void require_supported_types(const Graph& graph, const std::vector<ValueId>& values) {
  for (const ValueId id : values) {
    if (id == kAbsent) continue;
    const ValueInfo& value = graph.values[id];
    if (value.type == Type::none) reject("'", value.name, "' is not a tensor of a known type");
    if (size_of(value.type) == 0) reject("'", value.name, "' has the unsupported type ", name_of(value.type));
  }
}

}  // namespace

Declaration& Declaration::opsets(int first, int last) {
  first_opset = first;
  last_opset = last;
  return *this;
}

Declaration& Declaration::types(bool (*test)(Type)) {
  accepts = test;
  return *this;
}

Declaration& Declaration::host_inputs(std::vector<size_t> indices) {
  host_indices = std::move(indices);
  return *this;
}

Declaration& Declaration::shapes_only() {
  reads_data = false;
  return *this;
}

void Declaration::lower(Lowering lowering) {
  builder = [lowering = std::move(lowering)](const Node&) { return lowering; };
}

Declaration& Registry::operator()(std::string name, std::string domain) {
  Declaration& declaration = declarations_.emplace_back();
  declaration.domain = std::move(domain);
  declaration.name = std::move(name);
  return declaration;
}

Operator resolve(const Graph& graph, const Node& node) {
  const auto [first, last] = declarations().equal_range({node.domain, node.op});
  if (first == last) reject("the operator is not implemented");
  const auto found = std::find_if(first, last, [&](const auto& entry) {
    return node.opset >= entry.second.first_opset && node.opset <= entry.second.last_opset;
  });
  if (found == last) reject("version ", node.opset, " of the operator is not implemented");

  const Declaration& declaration = found->second;
  require_supported_types(graph, node.inputs);
  require_supported_types(graph, node.outputs);
  if (declaration.accepts != nullptr) {
    const Type type = graph.values[node.inputs.at(0)].type;
    if (!declaration.accepts(type)) reject("the operator is not implemented for ", name_of(type));
  }
  return {&declaration, declaration.builder(node)};
}

}  // namespace ortmlx::ops
