#include "ort/fused_node.h"

#include "ort/gpu_memory.h"
#include "ort/packing.h"
#include "runtime/devices.h"

namespace ortmlx::ort {
namespace {

class PoolThreads final : public Threads {
 public:
  explicit PoolThreads(Ort::KernelContext context) : context_(context) {}

  // An exception that left a thread of the pool would end the process.
  void run(size_t count, Task task, void* data) const override {
    struct Call {
      Task task;
      void* data;
      std::atomic_flag has_failed;
      std::exception_ptr error;
    } call{task, data, {}, nullptr};
    const auto guarded_task = [](void* self, size_t index) {
      Call& shared = *static_cast<Call*>(self);
      try {
        shared.task(shared.data, index);
      } catch (...) {
        if (!shared.has_failed.test_and_set()) shared.error = std::current_exception();
      }
    };
    context_.ParallelFor(guarded_task, count, 0, &call);
    if (call.error) std::rethrow_exception(call.error);
  }

 private:
  Ort::KernelContext context_;
};

}  // namespace

FusedNode::FusedNode(std::string name, Graph graph, std::shared_ptr<Session> session)
    : OrtNodeComputeInfo{},
      name_(std::move(name)),
      session_(std::move(session)),
      runner_(std::make_shared<Graph>(std::move(graph)), *session_, /*is_partition=*/true) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) noexcept -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) noexcept {
    const FusedNode& node = *static_cast<FusedNode*>(self);
    OrtStatus* status = guarded([&] { node.compute_or_retry(Ort::KernelContext(context)); });
    if (Timeline* timeline = node.session_->timeline()) timeline->flush();
    return status;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) noexcept {};
}

void FusedNode::compute_or_retry(Ort::KernelContext context) const {
  const Span span(session_->timeline(), "run", name_);
  try {
    compute(context);
  } catch (const std::bad_alloc&) {
    session_->release_memory();
    compute(context);
  }
}

void FusedNode::compute(Ort::KernelContext context) const {
  const Graph& graph = runner_.graph();
  const int device_id = session_->options().gpu.device_id;
  const auto type_of_output = [&](size_t index) { return graph.values[graph.outputs[index]].type; };
  const auto output = [&](size_t index, const Shape& shape) {
    const mx::SmallVector<int64_t> sizes(shape.begin(), shape.end());
    Ort::UnownedValue value = context.GetOutput(index, sizes.data(), sizes.size());
    return HostTensor::borrow(carrier_of(type_of_output(index)), shape, value.GetTensorMutableRawData(),
                              is_on_gpu(value, device_id));
  };

  HostValues inputs;
  inputs.reserve(graph.inputs.size());
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const Ort::ConstValue value = context.GetInput(i);
    inputs.emplace_back(unpacked(value, is_on_gpu(value, device_id)));
  }
  const HostValues results =
      runner_.run(std::move(inputs), PoolThreads(context), [&](size_t index, const Shape& shape) {
        return is_packed(type_of_output(index)) ? HostTensor() : output(index, shape);
      });
  for (size_t i = 0; i < results.size(); ++i) {
    const HostTensor& result = as_tensor(results[i]);
    const HostTensor target = output(i, result.shape);
    if (target.data() != result.data()) copy_elements(target, packed(result, type_of_output(i)));
  }
}

}  // namespace ortmlx::ort
