#include "ort/fused_node.h"

#include "ort/packing.h"

namespace ortmlx::ort {
namespace {

class PoolThreads final : public Threads {
 public:
  explicit PoolThreads(Ort::KernelContext context) : context_(context) {}
  void run(size_t count, Task task, void* data) const override { context_.ParallelFor(task, count, 0, data); }

 private:
  Ort::KernelContext context_;
};

}  // namespace

FusedNode::FusedNode(Graph graph, std::shared_ptr<Session> session)
    : OrtNodeComputeInfo{},
      session_(std::move(session)),
      runner_(std::make_shared<Graph>(std::move(graph)), *session_) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) noexcept -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) noexcept {
    return guarded([&] { static_cast<FusedNode*>(self)->compute(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) noexcept {};
}

void FusedNode::compute(Ort::KernelContext context) const {
  const Graph& graph = runner_.graph();
  const auto type_of_output = [&](size_t index) { return graph.values[graph.outputs[index]].type; };
  const auto memory_of_output = [&](size_t index, const Shape& shape) {
    const mx::SmallVector<int64_t> sizes(shape.begin(), shape.end());
    return context.GetOutput(index, sizes.data(), sizes.size()).GetTensorMutableRawData();
  };
  HostValues inputs;
  inputs.reserve(graph.inputs.size());
  for (size_t i = 0; i < graph.inputs.size(); ++i) inputs.emplace_back(unpacked(context.GetInput(i)));
  const HostValues outputs =
      runner_.run(std::move(inputs), PoolThreads(context), [&](size_t index, const Shape& shape) {
        return is_packed(type_of_output(index)) ? nullptr : memory_of_output(index, shape);
      });
  for (size_t i = 0; i < outputs.size(); ++i) {
    const HostTensor& tensor = as_tensor(outputs[i]);
    pack(tensor, type_of_output(i), memory_of_output(i, tensor.shape));
  }
}

}  // namespace ortmlx::ort
