#include "runtime/session.h"

#include "core/mlx_thread.h"
#include "fused/repeat.h"
#include "passes/passes.h"
#include "runtime/devices.h"
#include "tape/leaves.h"

namespace ortmlx {
namespace {

// Visits a tape and then the bodies of its loops.
void for_each_tape(Tape& tape, const std::function<void(Tape&)>& visit) {
  visit(tape);
  for (const array& node : tape.nodes()) {
    if (fused::Repeat* loop = fused::Repeat::of(node)) for_each_tape(loop->body, visit);
  }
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

Session::Session(const Options& options, Log log)
    : options_(options),
      log_(std::move(log)),
      backend_(open_backend(options)),
      plans_(*backend_, options.cache_limit_bytes) {}

PlanPtr Session::plan_for(const void* owner, Arguments arguments, const Trace& trace) {
  std::string signature;
  signature.reserve(128);
  const auto append = [&](const auto& value) { signature.append(reinterpret_cast<const char*>(&value), sizeof value); };
  append(reinterpret_cast<uintptr_t>(owner));
  for (const Argument& argument : arguments) {
    const HostTensor& tensor = *argument.tensor;
    append(tensor.rank());
    for (const int size : tensor.shape) append(size);
    if (argument.steers_shapes && tensor.count() > 0) signature.append(tensor.data<char>(), tensor.size());
  }

  PlanPtr plan = plans_.find(signature);
  if (plan) return plan;
  on_mlx_thread([&] {
    plan = plans_.find(signature);  // Another run may have made it meanwhile.
    if (plan) return;
    plan = make_plan(arguments, trace);
    plans_.insert(std::move(signature), plan);
  });
  return plan;
}

PlanPtr Session::make_plan(Arguments arguments, const Trace& trace) {
  Arrays traced;
  Arrays placeholders;
  for (const Argument& argument : arguments) {
    const auto& [type, shape, bytes] = *argument.tensor;
    if (argument.steers_shapes) {
      traced.push_back(constant(std::make_shared<Weight>(type, shape, bytes.get())));
    } else {
      traced.push_back(placeholders.emplace_back(placeholder(shape, type)));
    }
  }
  Tape tape(std::move(placeholders), trace(traced, folder_));
  traced.clear();

  auto plan = std::make_shared<Plan>();
  for_each_tape(tape, [&](Tape& part) {
    optimise(part, folder_);
    if (log_) log_("plans " + census(part));
    for (const array& node : part.nodes()) {
      if (WeightPtr weight = weight_of(node)) plan->constants.push_back(std::move(weight));
    }
  });
  for (const array& output : tape.outputs()) plan->outputs.push_back({type_of(output), output.shape(), nullptr});
  plan->executable = backend_->prepare(std::move(tape));
  plan->own_bytes = plan->executable->own_bytes();
  for (const WeightPtr& weight : plan->constants) plan->own_bytes += weight.use_count() == 1 ? weight->size() : 0;
  return plan;
}

}  // namespace ortmlx
