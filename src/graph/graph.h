// An ONNX graph, free of ONNX Runtime's API and of its lifetimes.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "core/weight.h"

namespace ortmlx {

// An index into Graph::values.
using ValueId = int;
constexpr ValueId kAbsent = -1;

struct ValueInfo {
  std::string name;
  Type type = Type::none;      // Of the elements; none if unknown, and for a map.
  bool is_container = false;   // A sequence or an optional.
  std::optional<Shape> shape;  // Known only for the outputs of a body, with 0 for open dimensions.
  WeightPtr weight;            // Set for a constant initializer, once a graph is compiled.
};

// A body's inputs are its formal ones followed by its node's implicit inputs.
struct Graph;
using Body = std::shared_ptr<const Graph>;

// The empty alternative stands for a kind that no operator of ours reads.
using Attribute = std::variant<std::monostate, int64_t, float, std::string, std::vector<int64_t>, std::vector<float>,
                               std::vector<std::string>, WeightPtr, Body>;

struct Node {
  std::string name;
  std::string domain;
  std::string op;
  int opset = 0;  // The version in which this form of the operator appeared.
  std::vector<ValueId> inputs;
  std::vector<ValueId> implicit_inputs;  // Outer-scope values that its subgraphs read.
  std::vector<ValueId> outputs;
  std::vector<Type> input_types, output_types;
  std::map<std::string, Attribute, std::less<>> attributes;

  // How messages name this node.
  std::string label() const { return text(op, " node '", name, "'"); }

  // Its inputs, implicit ones included.
  std::vector<ValueId> values_read() const {
    std::vector<ValueId> values = inputs;
    std::erase(values, kAbsent);
    values.insert(values.end(), implicit_inputs.begin(), implicit_inputs.end());
    return values;
  }

  std::vector<ValueId> values_written() const {
    std::vector<ValueId> values = outputs;
    std::erase(values, kAbsent);
    return values;
  }

  // Equal for nodes that differ only in which values they read and write.
  auto form() const { return std::tie(domain, op, opset, input_types, output_types, attributes); }

  bool has_input(size_t index) const { return index < inputs.size() && inputs[index] != kAbsent; }
  bool has_output(size_t index) const { return index < outputs.size() && outputs[index] != kAbsent; }

  template <class T>
  std::optional<T> find(std::string_view key) const {
    const auto found = attributes.find(key);
    if (found == attributes.end()) return std::nullopt;
    if (const T* value = std::get_if<T>(&found->second)) return *value;
    reject("attribute '", key, "' has an unsupported type");
  }

  template <class T>
  T get(std::string_view key) const {
    if (auto value = find<T>(key)) return *value;
    reject("attribute '", key, "' is missing");
  }

  int64_t integer(std::string_view key, int64_t fallback) const { return find<int64_t>(key).value_or(fallback); }
  bool flag(std::string_view key, bool fallback = false) const { return integer(key, fallback ? 1 : 0) != 0; }
  float number(std::string_view key, float fallback) const { return find<float>(key).value_or(fallback); }
  std::vector<int64_t> integers(std::string_view key) const {
    return find<std::vector<int64_t>>(key).value_or(std::vector<int64_t>{});
  }
  std::vector<float> numbers(std::string_view key) const {
    return find<std::vector<float>>(key).value_or(std::vector<float>{});
  }

  // A whole number from 1 to 2^31 - 1.
  int count(std::string_view key, std::optional<int64_t> fallback = std::nullopt) const {
    const int64_t value = fallback ? integer(key, *fallback) : get<int64_t>(key);
    if (value < 1 || value > INT32_MAX) reject("attribute '", key, "' is ", value);
    return static_cast<int>(value);
  }

  // A string attribute that must be one of `choices`; the first is the default.
  std::string choice(std::string_view key, std::initializer_list<std::string_view> choices) const {
    std::string value = find<std::string>(key).value_or(std::string(*choices.begin()));
    if (!std::ranges::contains(choices, value)) {
      reject("attribute '", key, "' is '", value, "', not one of ", bracketed(choices));
    }
    return value;
  }
};

struct Graph {
  std::vector<ValueInfo> values;
  std::vector<Node> nodes;  // In topological order.
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
};

}  // namespace ortmlx
