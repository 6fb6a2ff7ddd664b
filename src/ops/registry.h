// Operator declarations. Claiming a node and lowering it run the same function, so they cannot disagree.
#pragma once

#include <deque>
#include <functional>

#include "graph/graph.h"
#include "ops/host_step.h"
#include "ops/value.h"

namespace ortmlx::ops {

// The newest ai.onnx opset that the declarations were checked against.
constexpr int kNewestOpset = 28;

using Lowering = std::function<Outputs(const Inputs&)>;

// Reads a node's attributes and returns its lowering, or calls reject() with the reason for declining.
using Build = std::function<Lowering(const Node&)>;
using BuildHostStep = std::function<HostStep(const Node&)>;

constexpr auto kMicrosoft = "com.microsoft";
constexpr auto kMl = "ai.onnx.ml";

// Where an attention operator has its caches, and how it is lowered if they are passed by reference.
struct CachePorts {
  std::array<size_t, 2> pasts, presents;  // Of the keys and the values.
  size_t last_rows, total_length;
  // Gives no lowering for a node that needs the general one. The pasts come without rows, and the presents must
  // be [batch, heads, rows added, 0].
  Build builder;
};

// An output that may be an input with more rows.
struct Extension {
  size_t past, present;
};

struct Declaration {
  std::string domain;
  std::string name;
  int first_opset = 1;
  int last_opset = kNewestOpset;
  void (*gpu_check)(const Node&) = nullptr;
  std::vector<size_t> host_indices;
  bool reads_data = true;
  bool takes_narrow_types = false;
  bool (*draws)(const Node&) = nullptr;
  std::optional<CachePorts> cache_ports;
  std::vector<Extension> extensions;
  Build builder;
  BuildHostStep host_builder;  // Used without a lowering, and if the node handles a sequence or an optional.

  // The versions of the operator's schema that it covers.
  Declaration& opsets(int first, int last = kNewestOpset);
  // For an operator that means something else to ONNX Runtime's providers for GPUs. `check` may throw a Refusal.
  Declaration& on_a_gpu(void (*check)(const Node&));
  // Inputs whose elements steer shapes, and so must be known while planning.
  Declaration& host_inputs(std::vector<size_t> indices);
  // For an operator whose results follow from its inputs' shapes.
  Declaration& shapes_only();
  // For an operator that only moves elements, or that knows how narrow types are carried.
  Declaration& narrow_types();
  // For an operator whose nodes, or those that pass `test`, draw random numbers.
  Declaration& random(bool (*test)(const Node&) = [](const Node&) { return true; });
  Declaration& caches(CachePorts ports);
  Declaration& extends(std::vector<Extension> pairs);
  Declaration& on_host(BuildHostStep function);
  // The same for an operator without attributes.
  Declaration& host_step(HostStep step);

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
void declare_attention(Registry& op);
void declare_block_quantization(Registry& op);
void declare_casts(Registry& op);
void declare_causal_convolutions(Registry& op);
void declare_control_flow(Registry& op);
void declare_convolutions(Registry& op);
void declare_einsum(Registry& op);
void declare_experts(Registry& op);
void declare_generators(Registry& op);
void declare_group_query_attention(Registry& op);
void declare_image_decoder(Registry& op);
void declare_indexing(Registry& op);
void declare_linear_algebra(Registry& op);
void declare_linear_attention(Registry& op);
void declare_losses(Registry& op);
void declare_machine_learning(Registry& op);
void declare_microsoft_attention(Registry& op);
void declare_microsoft_layers(Registry& op);
void declare_normalizations(Registry& op);
void declare_pooling(Registry& op);
void declare_products(Registry& op);
void declare_quantization(Registry& op);
void declare_random(Registry& op);
void declare_recurrence(Registry& op);
void declare_reductions(Registry& op);
void declare_regions(Registry& op);
void declare_resize(Registry& op);
void declare_sampling(Registry& op);
void declare_scatters(Registry& op);
void declare_selections(Registry& op);
void declare_sequences(Registry& op);
void declare_shapes(Registry& op);
void declare_signal(Registry& op);
void declare_slicing(Registry& op);
void declare_support_vectors(Registry& op);
void declare_text(Registry& op);

const Registry& registry();

// Declines a node unless each attribute is absent or has this value.
void require_defaults(const Node& node, std::initializer_list<std::pair<const char*, int64_t>> attributes);

// A reason to decline a node that a change to the model would remove.
struct Refusal : std::invalid_argument {
  Refusal(const std::string& reason, const char* remedy) : std::invalid_argument(reason), remedy(remedy) {}
  const char* remedy;
};

const Declaration& declaration_for(const Node& node);

// Has a lowering or a host step.
struct Operator {
  const Declaration* declaration;
  Lowering lowering;
  HostStep host_step;
};

// The lowering of the ai.onnx operator `name` with the attributes of `node`, for operators that extend one.
Lowering lowering_of(const std::string& name, Node node);

// Throws std::invalid_argument, with the reason, for a node that must be declined.
Operator resolve(const Graph& graph, const Node& node);

// The same for what only an NVIDIA GPU must decline, in a node or its bodies.
void check_for_gpu(const Node& node);

}  // namespace ortmlx::ops
