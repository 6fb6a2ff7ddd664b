// What a tuned back end supplies in order to have tapes scheduled for it.
#pragma once

#include "backend/steps/cache_job.h"
#include "backend/steps/schedule.h"
#include "backend/steps/view.h"
#include "core/weight.h"

namespace ortmlx::steps {

class Builder;

// Copies and converts between two views of one shape in host memory.
using HostCopy = void (*)(const View& to, std::byte* to_buffer, const View& from, const std::byte* from_buffer);

class Target {
 public:
  virtual ~Target() = default;

  // The type in which intermediate tensors of `type` are stored.
  virtual Type storage(Type type) const = 0;

  // A weight's elements where kernels can read them.
  virtual std::shared_ptr<void> resident(Weight& weight) = 0;
  virtual HostCopy host_copy() const = 0;

  // Into how many parts to cut a reduction in order to keep the device busy.
  virtual int reduction_parts(const ReduceJob& job) const = 0;

  // In elements: the multiple that attention's row strides and offsets must be. 0 if there is no kernel.
  virtual int attention_alignment(Type type, int depth, int width) const = 0;

  // Whether a window over channels-first data should leave it so.
  virtual bool prefers_planes(const WindowShape& shape) const = 0;

  virtual Kernel kernel(const ElementwiseJob& job) = 0;
  virtual Kernel kernel(const GatherJob& job) = 0;
  virtual Kernel kernel(const BlendJob& job) = 0;
  virtual Kernel kernel(const ScatterJob& job) = 0;
  virtual Kernel kernel(const ScanJob& job) = 0;
  virtual Kernel kernel(const ReduceJob& job) = 0;
  virtual Kernel kernel(const RowJob& job) = 0;
  virtual Kernel kernel(const WindowJob& job) = 0;
  virtual Kernel kernel(const AttentionJob& job) = 0;

  // Emits the steps of a job, whose operands lack the scratch.
  virtual void attend(Builder& builder, const CacheJob& job, std::vector<View> operands) = 0;

  // Products and convolutions, whose layouts differ too much between devices to share a job. A right factor
  // that is a fused::Dequantize has no view.
  virtual bool has_product(const array& node) const = 0;
  virtual bool has_projection(const array& /*node*/) const { return false; }
  virtual View product(Builder& builder, const array& node) = 0;
  virtual bool has_conv(const array& node) const = 0;
  virtual View conv(Builder& builder, const array& node) = 0;

  // A kernel that also returns only when its work is done, so that it can be timed.
  virtual Kernel observed(Kernel kernel, const std::string& /*name*/) const { return kernel; }

  // Whether mlx_kernel() also knows this fused operation.
  virtual bool has_dense_kernel(const array& /*node*/) const { return false; }

  // Runs MLX's own primitive. Operands: the node's outputs, then its inputs, all dense in their own types.
  virtual Kernel mlx_kernel(const array& node) = 0;
};

// Called on the MLX thread. The body of a loop adds to the checks of the schedule around it.
Schedule schedule(Tape tape, Target& target, std::shared_ptr<Checks> checks = std::make_shared<Checks>());

}  // namespace ortmlx::steps
