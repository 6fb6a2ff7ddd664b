#include "runtime/graph_runner.h"

#include "core/exit_guard.h"
#include "core/mlx_thread.h"
#include "runtime/caches.h"
#include "runtime/devices.h"

namespace ortmlx {
namespace {

using Arguments = mx::SmallVector<Argument>;

const GraphRunner::Destination kAnywhere;

void run_plan(const Plan& plan, const Arguments& arguments, std::span<const HostTensor* const> results,
              Invocation invocation) {
  mx::SmallVector<const void*> inputs;
  mx::SmallVector<void*> outputs;
  for (const Argument& argument : arguments) {
    if (argument.steers_shapes) continue;
    inputs.push_back(argument.tensor->data());
    invocation.has_device_tensors |= argument.tensor->on_device;
  }
  for (const HostTensor* result : results) {
    outputs.push_back(result->data());
    invocation.has_device_tensors |= result->on_device;
  }
  invocation.inputs = {inputs.data(), inputs.size()};
  invocation.outputs = {outputs.data(), outputs.size()};
  const ExitGuard guard;
  plan.executable->run(invocation);
}

}  // namespace

GraphRunner::GraphRunner(std::shared_ptr<const Graph> graph, Session& session, bool is_partition)
    : graph_(std::move(graph)),
      session_(session),
      is_partition_(is_partition),
      stages_(cut_into_stages(*graph_, is_partition && !session.backend().is_plain())) {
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
    for (const Member& owner : stage.segment.cache_owners) {
      const std::vector lengths(std::from_range, owner.lengths());
      add_slots(lengths);
      add_constants(lengths);
    }
    if (auto layers = session.backend().is_plain() ? std::nullopt : find_layers(*graph_, stage.segment)) {
      add_slots(
          decoders_.try_emplace(&stage, *graph_, stage.segment, std::move(*layers)).first->second.prelude().outputs);
    }
    for (const Member& step : stage.host_steps) {
      for (const auto* values : {&step.node->inputs, &step.node->implicit_inputs, &step.node->outputs})
        add_slots(*values);
      add_constants(step.node->inputs);
      for (const auto& [name, attribute] : step.node->attributes) {
        if (const Body* body = std::get_if<Body>(&attribute))
          bodies_[body->get()] = std::make_unique<GraphRunner>(*body, session, /*is_partition=*/false);
      }
    }
  }
}

std::vector<KeySource> GraphRunner::keys() const {
  std::vector<KeySource> all;
  for (const Stage& stage : stages_) all.append_range(stage.segment.keys);
  for (const auto& body : bodies_) all.append_range(body.second->keys());
  return all;
}

const HostValue& GraphRunner::read(HostValues& values, ValueId id) const {
  HostValue& value = values[slots_.at(id)];
  if (const auto found = constants_.find(id); found != constants_.end()) value = found->second;
  if (auto* tensor = std::get_if<HostTensor>(&value); tensor != nullptr && tensor->on_device)
    *tensor = on_host(*tensor);
  return value;
}

HostValues GraphRunner::run(HostValues inputs, const Threads& threads, const Destination& destination) const {
  if (inputs.size() != graph_->inputs.size()) reject("a body has the wrong number of inputs");
  HostValues values(slots_.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[slots_.at(graph_->inputs[i])] = std::move(inputs[i]);
  Background background;
  const Run run{values, threads, destination, background};
  for (const Stage& stage : stages_) {
    for (const Member& step : stage.host_steps) run_step(step, values, threads);
    const bool is_last = &stage == &stages_.back();
    const auto decoder = decoders_.find(&stage);
    const bool is_done =
        stage.segment.outputs.empty() || (decoder != decoders_.end() && run_decoder(decoder->second, run, is_last));
    if (!is_done) {
      run_segment(stage.segment, std::bind_front(&Segment::trace, &stage.segment, std::cref(*graph_)), run, is_last);
    }
    for (const ValueId value : stage.last_read) values[slots_.at(value)] = {};
  }
  HostValues outputs = std::move(inputs);
  outputs.clear();
  for (const ValueId output : graph_->outputs)
    outputs.push_back(graph_->values[output].weight ? read(values, output) : values[slots_.at(output)]);
  return outputs;
}

void GraphRunner::run_step(const Member& step, HostValues& values, const Threads& threads) const {
  const Node& node = *step.node;
  const Span span(session_.timeline(), "host step", node.name);
  const auto run_body = [&](std::string_view attribute, HostValues arguments) {
    for (const ValueId captured : node.implicit_inputs) arguments.push_back(read(values, captured));
    return bodies_.at(node.get<Body>(attribute).get())->run(std::move(arguments), threads);
  };
  const auto run_whole = [&](const HostValues& inputs, int64_t trips, const ops::LoopLowering& lowering) {
    HostValues captured;
    for (const ValueId value : node.implicit_inputs) captured.push_back(read(values, value));
    return bodies_.at(node.get<Body>("body").get())->run_whole(inputs, captured, trips, lowering, threads);
  };
  ops::HostCall call{{}, threads, std::cref(run_body), std::cref(run_whole), session_.options().max_loop_trips};
  for (const ValueId input : node.inputs) call.inputs.push_back(input == kAbsent ? HostValue() : read(values, input));
  try {
    HostValues results = step.op.host_step(call);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!node.has_output(i)) continue;
      // An output that still borrows an input would change if the caller has bound another to that memory.
      auto* tensor = std::get_if<HostTensor>(&results.at(i));
      if (is_partition_ && tensor != nullptr && tensor->is_borrowed() && output_numbers_.contains(node.outputs[i])) {
        *tensor = host_copy(*tensor);
      }
      values[slots_.at(node.outputs[i])] = std::move(results[i]);
    }
  } catch (const std::logic_error& error) {
    reject(step.label, ": ", error.what());
  }
}

HostTensor& GraphRunner::place_output(const Plan& plan, ValueId id, Type type, const Shape& shape, HostValues& values,
                                      const Destination& destination) const {
  const auto number = output_numbers_.find(id);
  HostTensor wanted =
      destination && number != output_numbers_.end() ? destination(number->second, shape) : HostTensor();
  if (wanted.type == Type::none || (wanted.on_device && !plan.reads_gpu_memory)) {
    wanted = HostTensor::allocate(type, shape);
  }
  return values[slots_.at(id)].emplace<HostTensor>(std::move(wanted));
}

void GraphRunner::bind_caches(const Segment& segment, const Plan& plan, HostValues& values,
                              const Destination& destination, std::span<Cache> caches) const {
  for (size_t i = 0; i < caches.size(); ++i) {
    const Member& owner = segment.cache_owners[i / 2];
    const Node& node = *owner.node;
    const ValueId past_id = node.inputs[owner.caches->pasts[i % 2]];
    const ValueId present = node.outputs[owner.caches->presents[i % 2]];
    if (!plan.reads_gpu_memory) read(values, past_id);
    auto& past = std::get<HostTensor>(values[slots_.at(past_id)]);
    const HostTensor& last_rows = as_tensor(read(values, node.inputs[owner.caches->last_rows]));
    const int added = plan.outputs[std::ranges::find(segment.outputs, present) - segment.outputs.begin()].shape[2];
    int64_t total = 0;
    try {
      total = as_tensor(read(values, node.inputs[owner.caches->total_length])).only<int64_t>();
      const Shape shape = present_shape(past, last_rows, total, added);
      caches[i] =
          bind_cache(past, place_output(plan, present, past.type, shape, values, destination), last_rows, added);
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      reject(owner.label, " with a total length of ", total, " and a cache whose capacity is ", past.shape[2], ": ",
             error.what());
    }
  }
}

bool GraphRunner::run_decoder(const Decoder& decoder, const Run& run, bool is_last) const {
  const auto past = [&](ValueId id) -> const HostTensor& { return as_tensor(run.values[slots_.at(id)]); };
  const HostTensor& first = past(decoder.pasts()[0]);
  const auto differs = [&](ValueId id) { return past(id).shape != first.shape; };
  if (first.rank() != 4 || first.count() == 0 || std::ranges::any_of(decoder.pasts(), differs)) return false;
  const auto run_part = [&](const Segment& part, bool ends_graph) {
    return run_segment(part, std::bind_front(&Decoder::trace, &decoder, std::cref(part)), run, ends_graph);
  };
  return run_part(decoder.prelude(), false) && run_part(decoder.body(), is_last);
}

bool GraphRunner::run_segment(const Segment& segment, const Session::Trace& trace, const Run& run, bool is_last) const {
  const auto& [values, threads, destination, background] = run;
  std::vector<Cache> caches(2 * segment.cache_owners.size());
  Sequence made;
  if (!caches.empty() || !segment.keys.empty()) made.reserve(caches.size() + segment.keys.size() + 1);
  Arguments arguments;
  for (const Segment::Input& input : segment.inputs) {
    const HostTensor& tensor =
        as_tensor(input.steers_shapes ? read(values, input.value) : values[slots_.at(input.value)]);
    arguments.push_back({input.is_past ? &made.emplace_back(without_rows(tensor)) : &tensor, input.steers_shapes});
  }
  const auto add_argument = [&](HostTensor tensor) {
    arguments.push_back({&made.emplace_back(std::move(tensor)), false});
  };
  for (const KeySource& source : segment.keys) add_argument(HostTensor::of(Type::u64, {}, std::array{(*source)++}));
  if (!caches.empty())
    add_argument(HostTensor::borrow(Type::u8, {to_size(std::ssize(caches)), sizeof(Cache)}, caches.data()));

  const PlanPtr plan = session_.plan_for(&segment, {arguments.data(), arguments.size()}, !is_last, trace, &background);
  if (plan->outputs.empty()) return false;
  for (size_t i = 0; i < segment.inputs.size(); ++i) {
    if (arguments[i].tensor->on_device && !plan->reads_gpu_memory && plan->reads_argument[i]) {
      read(values, segment.inputs[i].value);
    }
  }
  bind_caches(segment, *plan, values, destination, caches);
  mx::SmallVector<const HostTensor*> results;
  for (size_t i = 0; i < segment.outputs.size(); ++i) {
    const ValueId id = segment.outputs[i];
    const HostTensor& planned = plan->outputs[i];
    const bool is_cache = values[slots_.at(id)].index() != 0;
    results.push_back(
        is_cache ? &planned
                 : &place_output(*plan, id, planned.type, planned.shape, values, is_last ? destination : kAnywhere));
  }
  run_plan(*plan, arguments, {results.data(), results.size()},
           {.inputs = {}, .outputs = {}, .threads = threads, .caches = caches, .timeline = session_.timeline()});
  return true;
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
  const Arrays results = segment.trace(*graph_, arguments, folder, nullptr);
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
  if (session_.backend().is_plain() || !is_traceable(formal_count)) return std::nullopt;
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

  const PlanPtr plan = session_.plan_for(this, {arguments.data(), arguments.size()}, /*feeds_host=*/false,
                                         [&](const Arrays& traced, Folder& folder, Origins*) {
                                           const auto first_captured = traced.begin() + std::ssize(inputs);
                                           return lowering({traced.begin(), first_captured}, [&](Arrays formals) {
                                             formals.insert(formals.end(), first_captured, traced.end() - 1);
                                             return trace(formals, folder);
                                           });
                                         });
  if (plan->outputs.empty()) return std::nullopt;
  HostValues results;
  results.reserve(plan->outputs.size());
  mx::SmallVector<const HostTensor*> outputs;
  for (const HostTensor& output : plan->outputs) {
    outputs.push_back(&as_tensor(results.emplace_back(HostTensor::allocate(output.type, output.shape))));
  }
  run_plan(*plan, arguments, {outputs.data(), outputs.size()},
           {.inputs = {}, .outputs = {}, .threads = threads, .timeline = session_.timeline()});
  return results;
}

}  // namespace ortmlx
