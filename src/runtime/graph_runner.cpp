#include "runtime/graph_runner.h"

#include "core/mlx_thread.h"

namespace ortmlx {

GraphRunner::GraphRunner(std::shared_ptr<const Graph> graph, Session& session)
    : graph_(std::move(graph)), session_(session), stages_(cut_into_stages(*graph_)) {
  const auto add_slots = [&](const std::vector<ValueId>& values) {
    for (const ValueId value : values) slots_.emplace(value, slots_.size());
  };
  // A weight is held on the host only if something there reads it.
  const auto add_constants = [&](const std::vector<ValueId>& values) {
    for (const ValueId value : values) {
      const WeightPtr weight = value == kAbsent ? nullptr : graph_->values[value].weight;
      if (weight) on_mlx_thread([&] { constants_[value] = {weight->type(), weight->shape(), weight->bytes()}; });
    }
  };
  add_slots(graph_->inputs);
  add_slots(graph_->outputs);
  add_constants(graph_->outputs);
  for (const ValueId output : graph_->outputs) output_numbers_.emplace(output, output_numbers_.size());
  for (const Stage& stage : stages_) {
    add_slots(stage.segment.outputs);
    for (const Member& step : stage.host_steps) {
      for (const auto* values : {&step.node->inputs, &step.node->implicit_inputs, &step.node->outputs})
        add_slots(*values);
      add_constants(step.node->inputs);
      for (const auto& [name, attribute] : step.node->attributes) {
        if (const Body* body = std::get_if<Body>(&attribute))
          bodies_[body->get()] = std::make_unique<GraphRunner>(*body, session);
      }
    }
  }
}

const HostValue& GraphRunner::read(HostValues& values, ValueId id) const {
  HostValue& value = values[slots_.at(id)];
  if (const auto found = constants_.find(id); found != constants_.end()) value = found->second;
  return value;
}

HostValues GraphRunner::run(HostValues inputs, const Threads& threads, const Destination& destination) const {
  if (inputs.size() != graph_->inputs.size()) reject("a body has the wrong number of inputs");
  HostValues values(slots_.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[slots_.at(graph_->inputs[i])] = std::move(inputs[i]);
  for (const Stage& stage : stages_) {
    for (const Member& step : stage.host_steps) run_step(step, values, threads);
    if (!stage.segment.outputs.empty()) {
      run_segment(stage.segment, values, threads, &stage == &stages_.back() ? destination : nullptr);
    }
    for (const ValueId value : stage.last_read) values[slots_.at(value)] = {};
  }
  HostValues outputs = std::move(inputs);
  outputs.clear();
  for (const ValueId output : graph_->outputs) outputs.push_back(read(values, output));
  return outputs;
}

void GraphRunner::run_step(const Member& step, HostValues& values, const Threads& threads) const {
  const Node& node = *step.node;
  const auto run_body = [&](std::string_view attribute, HostValues arguments) {
    for (const ValueId captured : node.implicit_inputs) arguments.push_back(values[slots_.at(captured)]);
    return bodies_.at(node.get<Body>(attribute).get())->run(std::move(arguments), threads);
  };
  ops::HostCall call{{}, threads, run_body, session_.options().max_loop_trips};
  for (const ValueId input : node.inputs) call.inputs.push_back(input == kAbsent ? HostValue() : read(values, input));
  try {
    HostValues results = step.op.host_step(call);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.has_output(i)) values[slots_.at(node.outputs[i])] = std::move(results.at(i));
    }
  } catch (const std::logic_error& error) {
    reject(step.label, ": ", error.what());
  }
}

void GraphRunner::run_segment(const Segment& segment, HostValues& values, const Threads& threads,
                              const Destination& destination) const {
  mx::SmallVector<const HostTensor*> arguments;
  mx::SmallVector<const void*> inputs;
  for (const Segment::Input& input : segment.inputs) {
    arguments.push_back(&as_tensor(values[slots_.at(input.value)]));
    if (!input.steers_shapes) inputs.push_back(arguments.back()->data());
  }
  mx::SmallVector<uint64_t> keys;
  for (const KeySource& source : segment.keys) keys.push_back((*source)++);
  for (const uint64_t& key : keys) inputs.push_back(&key);
  const PlanPtr plan = session_.plan_for(*graph_, segment, {arguments.data(), arguments.size()});

  mx::SmallVector<void*> outputs;
  for (size_t i = 0; i < segment.outputs.size(); ++i) {
    const ValueId id = segment.outputs[i];
    const Shape& shape = plan->output_shapes[i];
    const Type type = carrier_of(graph_->values[id].type);
    const auto number = output_numbers_.find(id);
    void* wanted = destination && number != output_numbers_.end() ? destination(number->second, shape) : nullptr;
    HostValue& value = values[slots_.at(id)];
    value = wanted != nullptr ? HostTensor::borrow(type, shape, wanted) : HostTensor::allocate(type, shape);
    outputs.push_back(as_tensor(value).data());
  }
  plan->executable->run({{inputs.data(), inputs.size()}, {outputs.data(), outputs.size()}, threads});
}

}  // namespace ortmlx
