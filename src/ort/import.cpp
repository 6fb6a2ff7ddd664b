#include "ort/import.h"

#include <unordered_map>

namespace ortmlx::ort {
namespace {

WeightPtr copy_tensor(Ort::ConstValue tensor) {
  const auto info = tensor.GetTensorTypeAndShapeInfo();
  const auto type = static_cast<Type>(info.GetElementType());
  if (size_of(type) == 0) return nullptr;
  return std::make_shared<Weight>(type, to_shape(info.GetShape()), tensor.GetTensorRawData());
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
      const WeightPtr weight = copy_tensor(tensor.GetConst());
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
      info.weight = copy_tensor(tensor);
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
