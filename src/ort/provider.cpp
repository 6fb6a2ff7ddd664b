#include "ort/provider.h"

#include "graph/partition.h"
#include "ort/fused_node.h"
#include "ort/import.h"
#include "runtime/warm_up.h"

namespace ortmlx::ort {
namespace {

OrtLoggingLevel level(bool is_asked_for) { return is_asked_for ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO; }

void inform(const Ort::Logger& logger, OrtLoggingLevel severity, const std::string& message) {
  ORT_CXX_LOG_NOEXCEPT(logger, severity, text(kProviderName, ' ', message).c_str());
}

// There is no session if its options were wrong.
void require_runnable(const Graph& graph, const Node& node, const Session* session) {
  ops::resolve(graph, node);
  if (session != nullptr && session->backend().reads_gpu_memory()) ops::check_for_gpu(node);
}

bool is_runnable(Ort::ConstNode node, const Session* session) {
  const Graph graph = import_structure({&node, 1}, {});
  try {
    require_runnable(graph, graph.nodes[0], session);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace

Provider::Provider(const SessionEntries& entries, bool has_gpu_memory, const OrtLogger* logger)
    : OrtEp{}, logger_(logger) {
  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused_nodes, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode**) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->compile(graphs, fused_nodes, {kernels, count}); });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) noexcept {
    for (OrtNodeComputeInfo* kernel : std::span(kernels, count)) delete static_cast<FusedNode*>(kernel);
  };
  try {
    const Options options = Options::parse(entries);
    if (options.gpu_memory && !has_gpu_memory) {
      reject(
          "memory=gpu needs another entry in ONNX Runtime's list of devices. Pass it to "
          "onnxruntime_ep_mlx.append_to_session_options");
    }
    const bool is_heard = logger_.GetLoggingSeverityLevel() <= level(options.verbose);
    session_ = std::make_shared<Session>(
        options, is_heard ? std::bind_front(inform, logger_, level(options.verbose)) : Session::Log());
  } catch (...) {
    setup_error_ = std::current_exception();
  }
}

void Provider::decline(const Node& node, const std::string& reason, const std::string& remedy) const {
  if (!session_) return;
  inform(logger_, level(session_->options().claim_debug), text("declines ", node.label(), ": ", reason));
  if (Timeline* timeline = session_->timeline()) {
    timeline->add("declined", node.name, {{"operator", node.op}, {"reason", reason}, {"remedy", remedy}});
    timeline->flush();
  }
}

void Provider::report(const std::string& name, const GraphRunner& runner) const {
  std::vector<std::string> host_steps;
  int64_t segments = 0;
  for (const Stage& stage : runner.stages()) {
    for (const Member& step : stage.host_steps) host_steps.push_back(step.label);
    segments += stage.segment.outputs.empty() ? 0 : 1;
  }
  const int64_t nodes = std::ssize(runner.graph().nodes);
  inform(logger_, level(session_->options().verbose),
         text("takes ", nodes, " nodes as ", segments, " segments and ", host_steps.size(), " host steps"));
  if (Timeline* timeline = session_->timeline()) {
    timeline->add("partition", name, {{"nodes", nodes}, {"segments", segments}, {"host_steps", host_steps}});
    timeline->flush();
  }
}

bool Provider::accepts(const Graph& graph, const Node& node) const {
  try {
    require_runnable(graph, node, session_.get());
    return true;
  } catch (const ops::Refusal& refusal) {
    decline(node, refusal.what(), refusal.remedy);
  } catch (const std::invalid_argument& refusal) {
    decline(node, refusal.what(), "Export the model without this form of the operator");
  }
  return false;
}

void Provider::check_warm_up(Ort::ConstGraph model) {
  std::vector<std::string> inputs;
  for (const Ort::ConstValueInfo& input : model.GetInputs()) inputs.push_back(input.GetName());
  for (const Options::InputShapes& shapes : session_->options().warm_up) {
    for (const auto& entry : shapes) {
      if (std::ranges::contains(inputs, entry.first)) continue;
      setup_error_ = std::make_exception_ptr(std::invalid_argument(
          text("option 'warm_up' names '", entry.first, "', but the model's inputs are ", bracketed(inputs))));
    }
  }
}

void Provider::claim(Ort::ConstGraph source, OrtEpGraphSupportInfo* support) {
  // Bodies are offered before their nodes, which we can take whole only if nothing inside is fused yet.
  if (const Ort::ConstNode owner = source.GetParentNode(); owner != nullptr && is_runnable(owner, session_.get()))
    return;
  const std::vector<Ort::ConstNode> nodes = source.GetNodes();
  const Graph graph = import_structure(nodes, source.GetOutputs());
  if (session_ && source.GetParentNode() == nullptr) check_warm_up(source);
  std::vector<bool> claimed(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    claimed[i] = nodes[i].GetEpName().empty() && (setup_error_ || accepts(graph, graph.nodes[i]));
  }
  const auto escapes = [&](const Node& node, const std::string& reason) {
    decline(node, reason, "Give the model tensors for inputs and outputs, not sequences or optionals");
  };
  const OrtNodeFusionOptions options{.ort_version_supported = ORT_API_VERSION, .drop_constant_initializers = true};
  for (const std::vector<int>& group : partition(graph, claimed, escapes)) {
    std::vector<const OrtNode*> members;
    members.reserve(group.size());
    for (const int index : group) members.push_back(nodes[index]);
    Ort::ThrowOnError(
        Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, members.data(), members.size(), &options));
  }
}

void Provider::compile(const OrtGraph** graphs, const OrtNode** fused_nodes,
                       std::span<OrtNodeComputeInfo*> kernels) const {
  if (setup_error_) std::rethrow_exception(setup_error_);
  std::vector<std::unique_ptr<FusedNode>> compiled;
  for (size_t i = 0; i < kernels.size(); ++i) {
    Graph graph = import_partition(Ort::ConstGraph(graphs[i]), Ort::ConstNode(fused_nodes[i]));
    const std::string name = Ort::ConstNode(fused_nodes[i]).GetName();
    const GraphRunner& runner =
        compiled.emplace_back(std::make_unique<FusedNode>(name, std::move(graph), session_))->runner();
    report(name, runner);
    for (const Options::InputShapes& shapes : session_->options().warm_up) {
      warm_up(runner, shapes, session_->backend().runs_until_warm());
    }
  }
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i] = compiled[i].release();
}

}  // namespace ortmlx::ort
