// Operator declarations. Claiming a node and lowering it run the same function, so they cannot disagree.
#pragma once

#include <deque>
#include <functional>

#include "graph/graph.h"
#include "ops/value.h"

namespace ortmlx::ops {

// The newest ai.onnx opset that the declarations were checked against.
constexpr int kNewestOpset = 28;

using Lowering = std::function<Outputs(const Inputs&)>;

// Reads a node's attributes and returns its lowering, or calls reject() with the reason for declining.
using Build = std::function<Lowering(const Node&)>;

struct Declaration {
  std::string domain;
  std::string name;
  int first_opset = 1;
  int last_opset = kNewestOpset;
  bool (*accepts)(Type) = nullptr;
  std::vector<size_t> host_indices;
  bool reads_data = true;
  Build builder;

  // The versions of the operator's schema that it covers.
  Declaration& opsets(int first, int last = kNewestOpset);
  // Narrows the first input's type beyond what the schema allows.
  Declaration& types(bool (*test)(Type));
  // Inputs whose elements steer shapes, and so must be known while planning.
  Declaration& host_inputs(std::vector<size_t> indices);
  // For an operator whose results follow from its inputs' shapes.
  Declaration& shapes_only();

  void build(Build function) { builder = std::move(function); }
  // For an operator without attributes.
  void lower(Lowering lowering);
};

class Registry {
 public:
  Declaration& operator()(std::string name, std::string domain = "");
  const std::deque<Declaration>& declarations() const { return declarations_; }

 private:
  std::deque<Declaration> declarations_;
};

// One function for each family of operators.
void declare_activations(Registry& op);
void declare_arithmetic(Registry& op);
void declare_convolutions(Registry& op);
void declare_generators(Registry& op);
void declare_indexing(Registry& op);
void declare_normalizations(Registry& op);
void declare_pooling(Registry& op);
void declare_products(Registry& op);
void declare_reductions(Registry& op);
void declare_shapes(Registry& op);
void declare_slicing(Registry& op);

struct Operator {
  const Declaration* declaration;
  Lowering lowering;
};

// Throws std::invalid_argument, with the reason, for a node that must be declined.
Operator resolve(const Graph& graph, const Node& node);

}  // namespace ortmlx::ops
