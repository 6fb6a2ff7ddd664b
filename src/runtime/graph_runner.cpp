#include "runtime/graph_runner.h"

#include "core/mlx_thread.h"

namespace ortmlx {
namespace {

using Arguments = mx::SmallVector<Session::Argument>;

void run_plan(const Plan& plan, const Arguments& arguments, std::span<void* const> outputs, const Threads& threads) {
  mx::SmallVector<const void*> inputs;
  for (const Session::Argument& argument : arguments) {
    if (!argument.steers_shapes) inputs.push_back(argument.tensor->data());
  }
  plan.executable->run({{inputs.data(), inputs.size()}, outputs, threads});
}

}  // namespace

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
  const auto run_whole = [&](const HostValues& inputs, int64_t trips, const ops::LoopLowering& lowering) {
    HostValues captured;
    for (const ValueId value : node.implicit_inputs) captured.push_back(values[slots_.at(value)]);
    return bodies_.at(node.get<Body>("body").get())->run_whole(inputs, captured, trips, lowering, threads);
  };
  ops::HostCall call{{}, threads, std::cref(run_body), std::cref(run_whole), session_.options().max_loop_trips};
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
  Arguments arguments;
  for (const Segment::Input& input : segment.inputs) {
    arguments.push_back({&as_tensor(values[slots_.at(input.value)]), input.steers_shapes});
  }
  Sequence keys;
  for (const KeySource& source : segment.keys) keys.push_back(HostTensor::of(Type::u64, {}, std::array{(*source)++}));
  for (const HostTensor& key : keys) arguments.push_back({&key, false});
  const PlanPtr plan =
      session_.plan_for(&segment, {arguments.data(), arguments.size()},
                        [&](const Arrays& traced, Folder& folder) { return segment.trace(*graph_, traced, folder); });

  mx::SmallVector<void*> outputs;
  for (size_t i = 0; i < segment.outputs.size(); ++i) {
    const ValueId id = segment.outputs[i];
    const auto& [type, shape, none] = plan->outputs[i];
    const auto number = output_numbers_.find(id);
    void* wanted = destination && number != output_numbers_.end() ? destination(number->second, shape) : nullptr;
    HostValue& value = values[slots_.at(id)];
    value = wanted != nullptr ? HostTensor::borrow(type, shape, wanted) : HostTensor::allocate(type, shape);
    outputs.push_back(as_tensor(value).data());
  }
  run_plan(*plan, arguments, {outputs.data(), outputs.size()}, threads);
}

bool GraphRunner::steers_shapes(ValueId input) const {
  return !stages_.empty() && std::ranges::any_of(stages_[0].segment.inputs, [&](const Segment::Input& candidate) {
    return candidate.value == input && candidate.steers_shapes;
  });
}

bool GraphRunner::is_traceable(size_t formal_count) const {
  if (stages_.size() != 1 || !stages_[0].host_steps.empty() || !stages_[0].segment.keys.empty()) return false;
  return std::ranges::none_of(std::span(graph_->inputs).first(formal_count),
                              [&](ValueId id) { return steers_shapes(id); });
}

Arrays GraphRunner::trace(const Arrays& inputs, Folder& folder) const {
  if (inputs.size() != graph_->inputs.size()) reject("a body has the wrong number of inputs");
  const Segment& segment = stages_[0].segment;
  std::unordered_map<ValueId, array> values;
  for (size_t i = 0; i < inputs.size(); ++i) values.emplace(graph_->inputs[i], inputs[i]);
  Arrays arguments;
  for (const Segment::Input& input : segment.inputs) arguments.push_back(values.at(input.value));
  const Arrays results = segment.trace(*graph_, arguments, folder);
  for (size_t i = 0; i < results.size(); ++i) values.emplace(segment.outputs[i], results[i]);
  Arrays outputs;
  for (const ValueId id : graph_->outputs) {
    outputs.push_back(graph_->values[id].weight ? constant(graph_->values[id].weight) : values.at(id));
  }
  return outputs;
}

std::optional<HostValues> GraphRunner::run_whole(const HostValues& inputs, const HostValues& captured, int64_t trips,
                                                 const ops::LoopLowering& lowering, const Threads& threads) const {
  const size_t formal_count = graph_->inputs.size() - captured.size();
  if (session_.unrolls_loops() || !is_traceable(formal_count)) return std::nullopt;
  // Stands for a captured weight, which the body holds itself.
  const HostTensor nothing{Type::u8, {0}, nullptr};
  Arguments arguments;
  for (const HostValue& input : inputs) arguments.push_back({std::get_if<HostTensor>(&input), false});
  for (size_t i = 0; i < captured.size(); ++i) {
    const ValueId id = graph_->inputs[formal_count + i];
    arguments.push_back(
        {graph_->values[id].weight ? &nothing : std::get_if<HostTensor>(&captured[i]), steers_shapes(id)});
  }
  if (std::ranges::any_of(arguments, [](const auto& argument) { return argument.tensor == nullptr; }))
    return std::nullopt;
  const HostTensor count = HostTensor::borrow(Type::i64, {}, &trips);
  arguments.push_back({&count, true});

  const PlanPtr plan =
      session_.plan_for(this, {arguments.data(), arguments.size()}, [&](const Arrays& traced, Folder& folder) {
        const auto first_captured = traced.begin() + std::ssize(inputs);
        return lowering({traced.begin(), first_captured}, [&](Arrays formals) {
          formals.insert(formals.end(), first_captured, traced.end() - 1);
          return trace(formals, folder);
        });
      });
  if (plan->outputs.empty()) return std::nullopt;
  HostValues results;
  mx::SmallVector<void*> outputs;
  for (const HostTensor& output : plan->outputs) {
    outputs.push_back(as_tensor(results.emplace_back(HostTensor::allocate(output.type, output.shape))).data());
  }
  run_plan(*plan, arguments, {outputs.data(), outputs.size()}, threads);
  return results;
}

}  // namespace ortmlx
