#include "ort/provider.h"

#include "graph/partition.h"
#include "ort/fused_node.h"
#include "ort/import.h"

namespace ortmlx::ort {
namespace {

void inform(const Ort::Logger& logger, const std::string& message) {
  ORT_CXX_LOG_NOEXCEPT(logger, ORT_LOGGING_LEVEL_INFO, text(kProviderName, ' ', message).c_str());
}

bool is_runnable(Ort::ConstNode node) {
  const Graph graph = import_structure({&node, 1}, {});
  try {
    ops::resolve(graph, graph.nodes[0]);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace

Provider::Provider(const OptionEntries& options, const OrtLogger* logger) : OrtEp{}, logger_(logger) {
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
    const bool is_heard = logger_.GetLoggingSeverityLevel() <= ORT_LOGGING_LEVEL_INFO;
    session_ = std::make_shared<Session>(Options::parse(options),
                                         is_heard ? std::bind_front(inform, logger_) : Session::Log());
  } catch (...) {
    setup_error_ = std::current_exception();
  }
}

bool Provider::accepts(const Graph& graph, const Node& node) const {
  try {
    ops::resolve(graph, node);
    return true;
  } catch (const std::invalid_argument& refusal) {
    inform(logger_, text("declines ", node.label(), ": ", refusal.what()));
    return false;
  }
}

void Provider::claim(Ort::ConstGraph source, OrtEpGraphSupportInfo* support) const {
  // Bodies are offered before their nodes, which we can take whole only if nothing inside is fused yet.
  if (const Ort::ConstNode owner = source.GetParentNode(); owner != nullptr && is_runnable(owner)) return;
  const std::vector<Ort::ConstNode> nodes = source.GetNodes();
  const Graph graph = import_structure(nodes, source.GetOutputs());
  std::vector<bool> claimed;
  for (size_t i = 0; i < nodes.size(); ++i) {
    claimed.push_back(nodes[i].GetEpName().empty() && (setup_error_ || accepts(graph, graph.nodes[i])));
  }
  const auto decline = [&](const Node& node, const std::string& reason) {
    inform(logger_, text("declines ", node.label(), ": ", reason));
  };
  const OrtNodeFusionOptions options{.ort_version_supported = ORT_API_VERSION, .drop_constant_initializers = true};
  for (const std::vector<int>& group : partition(graph, claimed, decline)) {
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
    compiled.push_back(std::make_unique<FusedNode>(std::move(graph), session_));
  }
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i] = compiled[i].release();
}

}  // namespace ortmlx::ort
