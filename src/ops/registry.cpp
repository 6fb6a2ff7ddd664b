#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// Returns whether any of the values is a container.
bool require_supported_types(const Graph& graph, const std::vector<ValueId>& values, bool narrow_too) {
  bool has_container = false;
  for (const ValueId id : values) {
    if (id == kAbsent) continue;
    const ValueInfo& value = graph.values[id];
    if (value.type == Type::none)
      throw Refusal("an input or output is not made of tensors of a known type",
                    "Declare the value's type in the model, and do without maps");
    if (size_of(narrow_too ? carrier_of(value.type) : value.type) == 0) {
      throw Refusal(text("an input or output has the unsupported type ", name_of(value.type)),
                    "Work on this type before or after the model, or cast it");
    }
    has_container |= value.is_container;
  }
  return has_container;
}

void require_runnable(const Graph& body) {
  for (const Node& inner : body.nodes) {
    try {
      resolve(body, inner);
    } catch (const std::invalid_argument& refusal) {
      reject("its body holds ", inner.label(), ": ", refusal.what());
    }
  }
}

}  // namespace

Declaration& Declaration::opsets(int first, int last) {
  first_opset = first;
  last_opset = last;
  return *this;
}

Declaration& Declaration::on_a_gpu(void (*check)(const Node&)) {
  gpu_check = check;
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

Declaration& Declaration::narrow_types() {
  takes_narrow_types = true;
  return *this;
}

Declaration& Declaration::random(bool (*test)(const Node&)) {
  draws = test;
  return *this;
}

Declaration& Declaration::caches(CachePorts ports) {
  cache_ports = std::move(ports);
  return *this;
}

Declaration& Declaration::extends(std::vector<Extension> pairs) {
  extensions = std::move(pairs);
  return *this;
}

Declaration& Declaration::on_host(BuildHostStep function) {
  host_builder = std::move(function);
  return narrow_types();
}

Declaration& Declaration::host_step(HostStep step) {
  return on_host([step = std::move(step)](const Node&) { return step; });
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

const Registry& registry() {
  static const Registry all = [] {
    Registry op;
    for (const auto declare : {declare_activations,
                               declare_arithmetic,
                               declare_attention,
                               declare_casts,
                               declare_control_flow,
                               declare_convolutions,
                               declare_einsum,
                               declare_generators,
                               declare_image_decoder,
                               declare_indexing,
                               declare_linear_algebra,
                               declare_losses,
                               declare_machine_learning,
                               declare_microsoft_attention,
                               declare_microsoft_layers,
                               declare_normalizations,
                               declare_pooling,
                               declare_products,
                               declare_quantization,
                               declare_random,
                               declare_recurrence,
                               declare_reductions,
                               declare_regions,
                               declare_resize,
                               declare_sampling,
                               declare_scatters,
                               declare_selections,
                               declare_sequences,
                               declare_shapes,
                               declare_signal,
                               declare_slicing,
                               declare_block_quantization,
                               declare_experts,
                               declare_group_query_attention,
                               declare_linear_attention,
                               declare_support_vectors,
                               declare_text,
                               declare_causal_convolutions}) {
      declare(op);
    }
    return op;
  }();
  return all;
}

const Declaration& declaration_for(const Node& node) {
  static const auto index = [] {
    std::multimap<std::pair<std::string, std::string>, const Declaration*> sorted;
    for (const Declaration& entry : registry().declarations())
      sorted.emplace(std::pair(entry.domain, entry.name), &entry);
    return sorted;
  }();
  const auto [first, last] = index.equal_range({node.domain, node.op});
  if (first == last)
    throw Refusal("the operator is not implemented",
                  "Express it in the operators of docs/operators.md, or move it out of the model");
  const auto found = std::find_if(first, last, [&](const auto& entry) {
    return node.opset >= entry.second->first_opset && node.opset <= entry.second->last_opset;
  });
  if (found == last)
    throw Refusal(text("version ", node.opset, " of the operator is not implemented"),
                  "Convert the model to an opset from 13 to 28 with onnx.version_converter");
  return *found->second;
}

Lowering lowering_of(const std::string& name, Node node) {
  node.domain = "";
  node.op = name;
  node.opset = kNewestOpset;
  return declaration_for(node).builder(node);
}

void require_defaults(const Node& node, std::initializer_list<std::pair<const char*, int64_t>> attributes) {
  for (const auto& [key, usual] : attributes) {
    if (node.integer(key, usual) != usual) reject("attribute '", key, "' is implemented only as ", usual);
  }
}

void check_for_gpu(const Node& node) {
  if (const auto check = declaration_for(node).gpu_check) check(node);
  for (const auto& [name, attribute] : node.attributes) {
    if (const Body* body = std::get_if<Body>(&attribute)) std::ranges::for_each((*body)->nodes, check_for_gpu);
  }
}

Operator resolve(const Graph& graph, const Node& node) {
  const Declaration& declaration = declaration_for(node);
  bool has_container = false;
  for (const auto* values : {&node.inputs, &node.implicit_inputs, &node.outputs}) {
    has_container |= require_supported_types(graph, *values, declaration.takes_narrow_types);
  }
  for (const auto& [name, attribute] : node.attributes) {
    if (const Body* body = std::get_if<Body>(&attribute)) require_runnable(**body);
  }
  if (declaration.builder && !has_container) {
    if (Lowering lowering = declaration.builder(node)) return {&declaration, std::move(lowering), nullptr};
  }
  if (!declaration.host_builder) reject("the operator is implemented only for tensors");
  return {&declaration, nullptr, declaration.host_builder(node)};
}

}  // namespace ortmlx::ops
