#include "backend/cuda/mlx_graph.h"

#include <mlx/backend/cuda/device.h>

#include "backend/plain/mlx_settings.h"
#include "core/mlx_thread.h"

static_assert(MLX_VERSION_NUMERIC == 32005, "check this file against the new MLX's CommandEncoder");

namespace ortmlx::cuda {
namespace {

using Encoder = mx::cu::CommandEncoder;

// Explicit instantiation may name private members, and this one hands them out through a friend.
struct Key {
  friend auto pending_members(Key);
};

template <auto... kMembers>
struct Expose {
  friend auto pending_members(Key) { return std::tuple(kMembers...); }
};

template struct Expose<&Encoder::graph_, &Encoder::from_nodes_, &Encoder::to_nodes_, &Encoder::temporaries_>;

// The encoder adds edges only when it launches, which it does not do from within a primitive.
void clone_pending(Encoder& encoder, MlxGraph& result) {
  const auto [graph, sources, targets, temporaries] = pending_members(Key{});
  cudaGraph_t clone = nullptr;
  check(cudaGraphClone(&clone, encoder.*graph));
  result.graph.reset(clone);
  for (size_t i = 0; i < (encoder.*sources).size(); ++i) {
    cudaGraphNode_t from = nullptr;
    cudaGraphNode_t to = nullptr;
    check(cudaGraphNodeFindInClone(&from, (encoder.*sources)[i], clone));
    check(cudaGraphNodeFindInClone(&to, (encoder.*targets)[i], clone));
    check(cudaGraphAddDependencies(clone, &from, &to, nullptr, 1));
  }
  result.buffers.insert(result.buffers.end(), (encoder.*temporaries).begin(), (encoder.*temporaries).end());
}

// Holding every buffer also keeps MLX from writing a result over an input.
void hold(const Arrays& arrays, MlxGraph& result) {
  for (const array& each : arrays) result.buffers.push_back(each.data_shared_ptr());
}

void encode(Arrays& outputs, MlxGraph& result) {
  outputs[0].primitive().eval_gpu(outputs[0].inputs(), outputs);
  for (array& output : outputs) output.set_status(array::Status::evaluated);
  hold(outputs, result);
}

}  // namespace

MlxGraph record_primitive(const Gpu& gpu, const array& node) {
  const mx::Device device(mx::Device::gpu, gpu.id);
  const DefaultDevice scope(device);
  const auto settings = plain::mlx_settings(gpu.settings.allow_tf32);
  const mx::Stream stream = mx::default_stream(device);
  // MLX runs what it has encoded once, and zeros are valid for every operand, indices included.
  Arrays inputs;
  for (const array& input : node.inputs()) inputs.push_back(mx::contiguous(mx::zeros(input.shape(), input.dtype())));
  mx::eval(inputs);
  mx::synchronize(stream);

  MlxGraph result;
  hold(inputs, result);
  Arrays outputs = reapply(node, inputs, stream);
  try {
    encode(outputs, result);
    for (array& output : outputs) {
      if (output.size() == 0 || output.flags().row_contiguous) continue;
      Arrays dense{mx::contiguous(output, false, stream)};
      encode(dense, result);
      output = dense[0];
    }
    clone_pending(mx::cu::get_command_encoder(stream), result);
  } catch (...) {
    mx::synchronize(stream);
    throw;
  }
  mx::synchronize(stream);
  result.instance = instantiate(result.graph);
  for (const Arrays* list : {&outputs, &inputs}) {
    for (const array& each : *list) result.operands.push_back(each.size() == 0 ? nullptr : mx::gpu_ptr<void>(each));
  }
  return result;
}

}  // namespace ortmlx::cuda
