#include "backend/cuda/mlx_steps.h"

#include <mutex>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/mlx_graph.h"
#include "core/mlx_thread.h"
#include "tape/leaves.h"

namespace ortmlx::cuda {
namespace {

// In bytes: the outputs, then the inputs.
std::vector<size_t> operand_sizes(const array& node) {
  std::vector<size_t> sizes;
  for (const Arrays& list : {node.outputs(), node.inputs()}) {
    for (const array& operand : list) sizes.push_back(operand.nbytes());
  }
  return sizes;
}

class DeviceStep {
 public:
  DeviceStep(const Gpu& gpu, const array& node)
      : gpu_(gpu), call_(detached(node)), sizes_(operand_sizes(node)), output_count_(node.outputs().size()) {}

  void run(const steps::Operands& operands, Queue& queue) {
    const MlxGraph& recorded = graph_for(queue.stream());
    for (size_t i = output_count_; i < sizes_.size(); ++i)
      copy_bytes(queue, recorded.operands[i], operands.at[i], sizes_[i]);
    queue.add(recorded.graph, recorded.instance);
    for (size_t i = 0; i < output_count_; ++i) copy_bytes(queue, operands.at[i], recorded.operands[i], sizes_[i]);
  }

 private:
  // Runs on different streams overlap, so each needs buffers of its own.
  const MlxGraph& graph_for(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (!graphs_.contains(stream)) {
      on_mlx_thread([&] {
        const CurrentDevice device(gpu_.id);
        graphs_.emplace(stream, record_primitive(gpu_, call_));
      });
    }
    return graphs_.at(stream);
  }

  const Gpu& gpu_;
  array call_;
  std::vector<size_t> sizes_;
  size_t output_count_;
  std::mutex mutex_;
  std::unordered_map<cudaStream_t, MlxGraph> graphs_;
};

}  // namespace

steps::Kernel device_step(const Gpu& gpu, const array& node) {
  return [step = std::make_shared<DeviceStep>(gpu, node)](const steps::Operands& operands, const steps::Frame& frame) {
    step->run(operands, Frame::of(frame).queue);
  };
}

steps::Kernel host_step(const array& node) {
  return [kernel = cpu::mlx_kernel(node), sizes = operand_sizes(node), output_count = node.outputs().size()](
             const steps::Operands& operands, const steps::Frame& frame) {
    check(cudaStreamSynchronize(Frame::of(frame).queue.stream()));
    std::vector<Bytes> buffers;
    steps::Operands on_host{};
    for (size_t i = 0; i < sizes.size(); ++i) {
      on_host.at[i] = buffers.emplace_back(allocate_bytes(sizes[i])).get();
      if (i >= output_count) copy_now(on_host.at[i], operands.at[i], sizes[i]);
    }
    kernel(on_host, frame);
    for (size_t i = 0; i < output_count; ++i) copy_now(operands.at[i], on_host.at[i], sizes[i]);
  };
}

}  // namespace ortmlx::cuda
