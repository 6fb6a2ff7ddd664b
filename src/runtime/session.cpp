#include "runtime/session.h"

#include "backend/cpu/cpu_backend.h"
#include "core/exit_guard.h"
#include "core/mlx_thread.h"
#include "runtime/devices.h"
#include "runtime/optimiser.h"
#include "tape/leaves.h"
#include "tape/origins.h"

namespace ortmlx {

Session::Session(const Options& options, Log log)
    : options_(options),
      log_(std::move(log)),
      timeline_(options.trace.empty() ? nullptr : &Timeline::open(options.trace)),
      backend_(open_backend(options)),
      host_backend_(backend_->reads_gpu_memory() ? cpu::make_backend() : nullptr),
      plans_(*backend_, options.cache_limit_bytes) {}

PlanPtr Session::plan_for(const void* owner, Arguments arguments, bool feeds_host, const Trace& trace,
                          Background* background) {
  const std::string signature = signature_of(owner, arguments);
  PlanPtr plan = plans_.find(signature);
  if (plan && timeline_ != nullptr) timeline_->add("cache", "plan found");
  if (!plan) {
    const ExitGuard guard;
    on_mlx_thread([&] { plan = find_or_make_plan(owner, arguments, feeds_host, trace); });
  }
  if (background == nullptr || plan->was_used.test() || plan->was_used.test_and_set()) return plan;
  if (const auto next = growth_.next(owner, arguments)) {
    background->start([=, this, guard = std::make_shared<ExitGuard>()] {
      find_or_make_plan(owner, next->arguments, feeds_host, trace);
    });
  }
  return plan;
}

PlanPtr Session::find_or_make_plan(const void* owner, Arguments arguments, bool feeds_host, const Trace& trace) {
  std::string signature = signature_of(owner, arguments);
  PlanPtr plan = plans_.find(signature);  // Another run may have made it meanwhile.
  if (plan) return plan;
  plan = make_plan(arguments, feeds_host, trace);
  plans_.insert(owner, std::move(signature), plan);
  return plan;
}

PlanPtr Session::make_plan(Arguments arguments, bool feeds_host, const Trace& trace) {
  Span span(timeline_, "plan", "plan");
  const auto origins = timeline_ == nullptr ? nullptr : std::make_unique<Origins>();
  Arrays traced;
  Arrays placeholders;
  for (const Argument& argument : arguments) {
    const auto& [type, shape, bytes, on_device] = *argument.tensor;
    if (argument.steers_shapes) {
      traced.push_back(constant(std::make_shared<Weight>(type, shape, bytes.get())));
    } else {
      traced.push_back(placeholders.emplace_back(placeholder(shape, type)));
    }
  }
  Tape tape(std::move(placeholders), trace(traced, folder_, origins.get()), origins.get());

  auto plan = std::make_shared<Plan>();
  for_each_tape(tape, [&](Tape& part) {
    optimise(part, folder_, options_);
    if (log_) log_("plans " + bracketed(census(part)));
    for (const array& node : part.nodes()) {
      if (WeightPtr weight = weight_of(node)) plan->constants.push_back(std::move(weight));
    }
  });
  for (const array& argument : std::exchange(traced, {})) plan->reads_argument.push_back(tape.contains(argument));
  for (const array& output : tape.outputs()) plan->outputs.push_back({type_of(output), output.shape(), nullptr});
  Backend& backend = host_backend_ && feeds_host && is_light(tape) ? *host_backend_ : *backend_;
  plan->reads_gpu_memory = backend.reads_gpu_memory();
  if (timeline_ != nullptr) span.details = {{"operations", census(tape)}, {"on_gpu", int64_t{plan->reads_gpu_memory}}};
  // Its own constants are those that only it and the tape hold.
  for (const WeightPtr& weight : plan->constants) plan->own_bytes += weight.use_count() == 2 ? weight->size() : 0;
  plan->executable = backend.prepare(std::move(tape));
  plan->own_bytes += plan->executable->own_bytes();
  return plan;
}

}  // namespace ortmlx
