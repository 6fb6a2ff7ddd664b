#include "runtime/partition_runner.h"

#include "core/mlx_thread.h"
#include "passes/passes.h"
#include "runtime/devices.h"

namespace ortmlx {
namespace {

size_t size_in_bytes(std::span<const int64_t> shape, Type type) {
  return element_count(to_shape(shape)) * size_of(type);
}

void optimise(Tape& tape, Folder& folder) {
  folder.fold(tape);
  passes::fuse_activations(tape);
  passes::fuse_norms(tape);
  passes::fuse_attention(tape);
  passes::fuse_epilogues(tape);
  passes::merge_projections(tape);
  folder.fold(tape);
}

// How many of each primitive a tape runs, leaves and views aside.
std::string census(const Tape& tape) {
  std::map<std::string, int> counts;
  for (const array& node : tape.nodes()) {
    if (!node.inputs().empty() && !is_view(node)) ++counts[node.primitive().name()];
  }
  std::vector<std::string> entries;
  entries.reserve(counts.size());
  for (const auto& [name, count] : counts) entries.push_back(text(count, ' ', name));
  return bracketed(entries);
}

}  // namespace

Session::Session(const Options& options) : backend(open_backend(options)), plans(*backend, options.cache_limit_bytes) {}

PartitionRunner::PartitionRunner(Graph graph, std::shared_ptr<Session> session)
    : graph_(std::move(graph)), segments_(cut_into_segments(graph_)), session_(std::move(session)) {
  const auto add_slots = [&](const std::vector<ValueId>& values) {
    for (const ValueId value : values) slots_.emplace(value, slots_.size());
  };
  add_slots(graph_.inputs);
  add_slots(graph_.outputs);
  for (const Segment& segment : segments_) add_slots(segment.outputs);
}

void PartitionRunner::run(const Caller& caller) const {
  const size_t input_count = graph_.inputs.size();
  std::vector<HostTensor> tensors(slots_.size());
  std::vector<Bytes> between_segments;
  for (size_t i = 0; i < input_count; ++i) tensors[i] = caller.input(i);

  for (const Segment& segment : segments_) {
    mx::SmallVector<const HostTensor*> arguments;
    mx::SmallVector<const void*> inputs;
    for (const Segment::Input& input : segment.inputs) {
      arguments.push_back(&tensors[slots_.at(input.value)]);
      if (!input.steers_shapes) inputs.push_back(arguments.back()->data);
    }
    const PlanPtr plan = plan_for(segment, {arguments.data(), arguments.size()});

    mx::SmallVector<void*> outputs;
    for (size_t i = 0; i < segment.outputs.size(); ++i) {
      const std::vector<int64_t>& shape = plan->output_shapes[i];
      const size_t slot = slots_.at(segment.outputs[i]);
      if (slot < input_count + graph_.outputs.size()) {
        outputs.push_back(caller.allocate_output(slot - input_count, shape));
      } else {
        between_segments.push_back(allocate_bytes(size_in_bytes(shape, graph_.values[segment.outputs[i]].type)));
        outputs.push_back(between_segments.back().get());
      }
      tensors[slot] = {{shape.begin(), shape.end()}, outputs.back()};
    }
    plan->executable->run({{inputs.data(), inputs.size()}, {outputs.data(), outputs.size()}, caller});
  }
}

PlanPtr PartitionRunner::plan_for(const Segment& segment, Arguments arguments) const {
  std::string signature;
  signature.reserve(128);
  const auto append = [&](const auto& value) { signature.append(reinterpret_cast<const char*>(&value), sizeof value); };
  append(reinterpret_cast<uintptr_t>(&segment));
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& [shape, data] = *arguments[i];
    append(shape.size());
    for (const int64_t size : shape) append(size);
    if (!segment.inputs[i].steers_shapes) continue;
    const size_t size = size_in_bytes({shape.data(), shape.size()}, graph_.values[segment.inputs[i].value].type);
    if (size > 0) signature.append(static_cast<const char*>(data), size);
  }

  PlanPtr plan = session_->plans.find(signature);
  if (plan) return plan;
  on_mlx_thread([&] {
    plan = session_->plans.find(signature);  // Another run may have made it meanwhile.
    if (plan) return;
    plan = make_plan(segment, arguments);
    session_->plans.insert(std::move(signature), plan);
  });
  return plan;
}

PlanPtr PartitionRunner::make_plan(const Segment& segment, Arguments arguments) const {
  Arrays traced;
  Arrays placeholders;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& [sizes, data] = *arguments[i];
    const Shape shape = to_shape({sizes.data(), sizes.size()});
    const Type type = graph_.values[segment.inputs[i].value].type;
    if (segment.inputs[i].steers_shapes) {
      traced.push_back(constant(std::make_shared<Weight>(type, shape, data)));
    } else {
      traced.push_back(placeholders.emplace_back(placeholder(shape, type)));
    }
  }
  Tape tape(std::move(placeholders), segment.trace(graph_, traced, session_->folder));
  traced.clear();
  optimise(tape, session_->folder);
  if (session_->log) session_->log("plans " + census(tape));

  auto plan = std::make_shared<Plan>();
  for (const array& output : tape.outputs())
    plan->output_shapes.emplace_back(output.shape().begin(), output.shape().end());
  for (const array& node : tape.nodes()) {
    if (WeightPtr weight = weight_of(node)) plan->constants.push_back(std::move(weight));
  }
  plan->executable = session_->backend->prepare(std::move(tape));
  plan->own_bytes = plan->executable->own_bytes();
  for (const WeightPtr& weight : plan->constants) plan->own_bytes += weight.use_count() == 1 ? weight->size() : 0;
  return plan;
}

}  // namespace ortmlx
