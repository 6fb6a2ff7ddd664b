#include "backend/cuda/queue.h"

#include <mutex>
#include <set>

namespace ortmlx::cuda {
namespace {

// Kernels overlap on a multiprocessor only if they agree on how its memory is split, so all ask for the same.
void configure_once(const Gpu& gpu, const void* kernel) {
  static std::mutex mutex;
  static auto& configured = *std::make_unique<std::set<std::pair<int, const void*>>>().release();
  const std::lock_guard lock(mutex);
  if (configured.contains({gpu.id, kernel})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  configured.emplace(gpu.id, kernel);
}

}  // namespace

GraphInstance Queue::record(const std::function<void(Queue&)>& enqueue) const {
  const Graph graph = make_graph();
  Queue recorder(gpu_, stream_, memory_);
  recorder.graph_ = graph.get();
  enqueue(recorder);
  return instantiate(graph);
}

void Queue::launch(const void* kernel, const Grid& grid, void** arguments) {
  if (grid.blocks > INT32_MAX) reject("an operation needs ", grid.blocks, " blocks, more than a GPU can launch");
  configure_once(gpu_, kernel);
  const dim3 blocks(static_cast<unsigned>(grid.blocks));
  const dim3 threads(grid.threads);
  const auto shared_bytes = static_cast<unsigned>(grid.shared_bytes);
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = gpu_.has_hopper_features() ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  if (graph_ == nullptr) {
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream_, attributes, grid.cluster > 1 ? 2U : 1U};
    check(cudaLaunchKernelExC(&config, kernel, arguments));
    return;
  }

  const cudaKernelNodeParams parameters{const_cast<void*>(kernel), blocks, threads, shared_bytes, arguments, nullptr};
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters));
  if (grid.cluster > 1) check(cudaGraphKernelNodeSetAttribute(node, attributes[1].id, &attributes[1].val));
  cudaGraphEdgeData edge{};
  if (last_is_ours_ && gpu_.has_hopper_features()) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
  for (cudaGraphNode_t last : last_nodes_) check(cudaGraphAddDependencies(graph_, &last, &node, &edge, 1));
  last_nodes_ = {node};
  last_is_ours_ = true;
}

void Queue::add(const Graph& graph, const GraphInstance& instance) {
  if (graph_ == nullptr) return check(cudaGraphLaunch(instance.get(), stream_));
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddChildGraphNode(&node, graph_, last_nodes_.data(), last_nodes_.size(), graph.get()));
  last_nodes_ = {node};
  last_is_ours_ = false;
}

void Queue::call(const std::function<void()>& library) {
  if (graph_ == nullptr) return library();
  check(cudaStreamBeginCaptureToGraph(stream_, graph_, last_nodes_.data(), nullptr, last_nodes_.size(),
                                      cudaStreamCaptureModeRelaxed));
  cudaGraph_t same_graph = nullptr;
  try {
    library();
    cudaStreamCaptureStatus status{};
    const cudaGraphNode_t* nodes = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    size_t count = 0;
    check(cudaStreamGetCaptureInfo(stream_, &status, nullptr, nullptr, &nodes, &edges, &count));
    last_nodes_.assign(nodes, nodes + count);
    last_is_ours_ = false;
  } catch (...) {
    cudaStreamEndCapture(stream_, &same_graph);
    throw;
  }
  check(cudaStreamEndCapture(stream_, &same_graph));
}

}  // namespace ortmlx::cuda
