#include "ort/fused_node.h"

namespace ortmlx::ort {
namespace {

class KernelCaller final : public Caller {
 public:
  explicit KernelCaller(OrtKernelContext* context) : context_(context) {}

  HostTensor input(size_t index) const override {
    const Ort::ConstValue value = context_.GetInput(index);
    const std::vector<int64_t> shape = value.GetTensorTypeAndShapeInfo().GetShape();
    return {{shape.begin(), shape.end()}, value.GetTensorRawData()};
  }

  void* allocate_output(size_t index, std::span<const int64_t> shape) const override {
    return context_.GetOutput(index, shape.data(), shape.size()).GetTensorMutableRawData();
  }

  void run(size_t count, Task task, void* data) const override { context_.ParallelFor(task, count, 0, data); }

 private:
  Ort::KernelContext context_;
};

}  // namespace

FusedNode::FusedNode(Graph graph, std::shared_ptr<Session> session)
    : OrtNodeComputeInfo{}, runner_(std::move(graph), std::move(session)) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) noexcept -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) noexcept {
    return guarded([&] { static_cast<FusedNode*>(self)->runner_.run(KernelCaller(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) noexcept {};
}

}  // namespace ortmlx::ort
