#include "ort/import.h"

#include <unordered_map>

#include "ort/packing.h"

namespace ortmlx::ort {
namespace {

// The only way to take a reference to a value's memory is to put the value in a sequence.
Bytes shared_memory(Ort::ConstValue tensor) {
  const OrtValue* element = tensor;
  OrtValue* sequence = nullptr;
  Ort::ThrowOnError(Ort::GetApi().CreateValue(&element, 1, ONNX_TYPE_SEQUENCE, &sequence));
  return {static_cast<std::byte*>(const_cast<void*>(tensor.GetTensorRawData())),
          [sequence, size = tensor.GetTensorSizeInBytes()](std::byte*) {
            Ort::GetApi().ReleaseValue(sequence);
            note_freed_from_heap(size);
          }};
}

// ONNX Runtime holds every initializer until all partitions are compiled, so copies would double the peak.
WeightPtr to_weight(Ort::ConstValue tensor, bool may_share) {
  constexpr size_t kSmallestShared = size_t{64} << 10U;
  if (size_of(carrier_of(type_from(tensor.GetTensorTypeAndShapeInfo().GetElementType()))) == 0) return nullptr;
  const HostTensor host = unpacked(tensor);
  const bool is_as_stored = host.data() == tensor.GetTensorRawData();
  const bool is_aligned = reinterpret_cast<uintptr_t>(host.data()) % size_of(host.type) == 0;
  if (may_share && is_as_stored && is_aligned && host.size() >= kSmallestShared) {
    return std::make_shared<Weight>(host.type, host.shape, shared_memory(tensor));
  }
  return std::make_shared<Weight>(host.type, host.shape, host.data());
}

template <class T>
Attribute read_one(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T>
Attribute read_list(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

Attribute read(Ort::ConstOpAttr attribute) {
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_INT: return read_one<int64_t>(attribute);
    case ORT_OP_ATTR_FLOAT: return read_one<float>(attribute);
    case ORT_OP_ATTR_STRING: return read_one<std::string>(attribute);
    case ORT_OP_ATTR_INTS: return read_list<int64_t>(attribute);
    case ORT_OP_ATTR_FLOATS: return read_list<float>(attribute);
    case ORT_OP_ATTR_STRINGS: return read_list<std::string>(attribute);
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor;
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      const WeightPtr weight = to_weight(tensor.GetConst(), /*may_share=*/false);
      return weight ? Attribute(weight) : Attribute();
    }
    default: return {};
  }
}

// Null if ONNX Runtime could not infer it.
Ort::ConstTypeInfo type_info(Ort::ConstValueInfo value) {
  const OrtTypeInfo* info = nullptr;
  const Ort::Status status(Ort::GetApi().GetValueInfoTypeInfo(value, &info));
  return Ort::ConstTypeInfo(status.IsOK() ? info : nullptr);
}

Type element_type(Ort::ConstTypeInfo type) {
  switch (type == nullptr ? ONNX_TYPE_UNKNOWN : type.GetONNXType()) {
    case ONNX_TYPE_TENSOR: return type_from(type.GetTensorTypeAndShapeInfo().GetElementType());
    case ONNX_TYPE_SEQUENCE: return element_type(type.GetSequenceTypeInfo().GetSequenceElementType().GetConst());
    case ONNX_TYPE_OPTIONAL: return element_type(type.GetOptionalTypeInfo().GetOptionalElementType().GetConst());
    default: return Type::none;
  }
}

std::optional<Shape> declared_shape(Ort::ConstTypeInfo type) {
  if (type == nullptr || type.GetONNXType() != ONNX_TYPE_TENSOR) return std::nullopt;
  std::vector<int64_t> sizes = type.GetTensorTypeAndShapeInfo().GetShape();
  for (int64_t& size : sizes) size = size < 0 || size > INT32_MAX ? 0 : size;
  return Shape(sizes.begin(), sizes.end());
}

class Importer {
 public:
  explicit Importer(bool with_weights) : with_weights_(with_weights) {}

  std::vector<ValueId> add(const std::vector<Ort::ConstValueInfo>& values, bool may_be_weights) {
    std::vector<ValueId> ids;
    ids.reserve(values.size());
    for (const Ort::ConstValueInfo& value : values) ids.push_back(add(value, may_be_weights));
    return ids;
  }

  void add(Ort::ConstNode source) {
    Node node;
    node.domain = source.GetDomain() == "ai.onnx" ? "" : source.GetDomain();
    node.op = source.GetOperatorType();
    node.opset = source.GetSinceVersion();
    node.inputs = add(source.GetInputs(), with_weights_);
    node.implicit_inputs = add(source.GetImplicitInputs(), with_weights_);
    node.outputs = add(source.GetOutputs(), false);
    node.input_types = types_of(node.inputs);
    node.output_types = types_of(node.outputs);
    node.name = source.GetName();
    if (node.name.empty() && node.has_output(0)) node.name = graph.values[node.outputs[0]].name;
    for (const auto& [name, body] : source.GetSubgraphs()) node.attributes.emplace(name, read_body(body, node));
    for (const Ort::ConstOpAttr& attribute : source.GetAttributes()) {
      node.attributes.emplace(attribute.GetName(), read(attribute));
    }
    graph.nodes.push_back(std::move(node));
  }

  Graph graph;

 private:
  std::vector<Type> types_of(const std::vector<ValueId>& values) const {
    std::vector<Type> types;
    types.reserve(values.size());
    for (const ValueId id : values) types.push_back(id == kAbsent ? Type::none : graph.values[id].type);
    return types;
  }

  Body read_body(Ort::ConstGraph source, const Node& owner) const {
    Importer inner(with_weights_);
    Graph& body = inner.graph;
    body.inputs = inner.add(source.GetInputs(), false);
    // A body's own names hide the outer ones, which its node's other bodies may still read.
    inner.add(source.GetInitializers(), with_weights_);
    for (const ValueId outer : owner.implicit_inputs) {
      body.inputs.push_back(static_cast<ValueId>(body.values.size()));
      inner.ids_.try_emplace(body.values.emplace_back(graph.values[outer]).name, body.inputs.back());
    }
    for (const Ort::ConstNode& node : source.GetNodes()) inner.add(node);
    for (const Ort::ConstValueInfo& output : source.GetOutputs()) {
      body.outputs.push_back(inner.add(output, false));
      body.values[body.outputs.back()].shape = declared_shape(type_info(output));
    }
    return std::make_shared<Graph>(std::move(body));
  }

  ValueId add(Ort::ConstValueInfo value, bool may_be_weight) {
    if (value == nullptr) return kAbsent;
    const auto [entry, is_new] = ids_.try_emplace(value.GetName(), static_cast<ValueId>(graph.values.size()));
    if (!is_new) return entry->second;
    const Ort::ConstTypeInfo type = type_info(value);
    ValueInfo& info = graph.values.emplace_back();
    info.name = entry->first;
    info.type = element_type(type);
    info.is_container = type != nullptr && type.GetONNXType() != ONNX_TYPE_TENSOR;
    if (may_be_weight && value.IsConstantInitializer()) {
      Ort::ConstValue tensor;
      Ort::ThrowOnError(value.GetInitializer(tensor));
      // A mapped file could be rewritten under us.
      Ort::ExternalInitializerInfo file(nullptr);
      Ort::ThrowOnError(value.GetExternalInitializerInfo(file));
      info.weight = to_weight(tensor, /*may_share=*/file == nullptr);
    }
    return entry->second;
  }

  bool with_weights_;
  std::unordered_map<std::string, ValueId> ids_;
};

}  // namespace

Graph import_structure(std::span<const Ort::ConstNode> nodes, const std::vector<Ort::ConstValueInfo>& outputs) {
  Importer importer(/*with_weights=*/false);
  for (const Ort::ConstNode& node : nodes) importer.add(node);
  importer.graph.outputs = importer.add(outputs, false);
  return std::move(importer.graph);
}

Graph import_partition(Ort::ConstGraph graph, Ort::ConstNode fused_node) {
  Importer importer(/*with_weights=*/true);
  importer.graph.inputs = importer.add(fused_node.GetInputs(), false);
  for (const Ort::ConstNode& node : graph.GetNodes()) importer.add(node);
  importer.graph.outputs = importer.add(fused_node.GetOutputs(), false);
  return std::move(importer.graph);
}

}  // namespace ortmlx::ort
