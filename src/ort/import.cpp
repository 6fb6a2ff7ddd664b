#include "ort/import.h"

#include <unordered_map>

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
  const auto info = tensor.GetTensorTypeAndShapeInfo();
  const auto type = static_cast<Type>(info.GetElementType());
  if (size_of(type) == 0) return nullptr;
  const void* data = tensor.GetTensorRawData();
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % size_of(type) == 0;
  if (may_share && is_aligned && tensor.GetTensorSizeInBytes() >= kSmallestShared) {
    return std::make_shared<Weight>(type, to_shape(info.GetShape()), shared_memory(tensor));
  }
  return std::make_shared<Weight>(type, to_shape(info.GetShape()), data);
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
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor;
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      const WeightPtr weight = to_weight(tensor.GetConst(), /*may_share=*/false);
      return weight ? Attribute(weight) : Attribute();
    }
    default: return {};
  }
}

Type element_type(Ort::ConstValueInfo value) {
  const OrtTypeInfo* info = nullptr;
  const Ort::Status status(Ort::GetApi().GetValueInfoTypeInfo(value, &info));
  const Ort::ConstTypeInfo type(info);
  if (!status.IsOK() || info == nullptr || type.GetONNXType() != ONNX_TYPE_TENSOR) return Type::none;
  return static_cast<Type>(type.GetTensorTypeAndShapeInfo().GetElementType());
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
    node.name = source.GetName();
    if (node.name.empty() && node.has_output(0)) node.name = graph.values[node.outputs[0]].name;
    for (const Ort::ConstOpAttr& attribute : source.GetAttributes()) {
      node.attributes.emplace(attribute.GetName(), read(attribute));
    }
    graph.nodes.push_back(std::move(node));
  }

  Graph graph;

 private:
  ValueId add(Ort::ConstValueInfo value, bool may_be_weight) {
    if (value == nullptr) return kAbsent;
    const auto [entry, is_new] = ids_.try_emplace(value.GetName(), static_cast<ValueId>(graph.values.size()));
    if (!is_new) return entry->second;
    ValueInfo& info = graph.values.emplace_back(ValueInfo{entry->first, element_type(value), nullptr});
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

Graph import_structure(std::span<const Ort::ConstNode> nodes) {
  Importer importer(/*with_weights=*/false);
  for (const Ort::ConstNode& node : nodes) importer.add(node);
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
