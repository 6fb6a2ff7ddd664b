#include "backend/cpu/cpu_backend.h"

#include <cstring>

#include "backend/context_pool.h"
#include "backend/cpu/convolutions.h"
#include "backend/cpu/dense_kernels.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/products.h"
#include "core/mlx_thread.h"

namespace ortmlx::cpu {
namespace {

using namespace steps;

class CpuTarget final : public Target {
 public:
  Type storage(Type type) const override { return is_half(type) ? Type::f32 : type; }
  std::shared_ptr<void> resident(Weight& weight) override { return weight.bytes(); }
  HostCopy host_copy() const override { return copy; }

  int reduction_parts(const ReduceJob& job) const override {
    constexpr int64_t kEnoughResults = 16;
    constexpr int64_t kTermsPerPart = 32768;
    const int64_t abreast = job.along_kept ? std::min<int64_t>(job.kept.inner_size(), kReducedColumns) : 1;
    if (job.kept.count / abreast >= kEnoughResults) return 1;
    return static_cast<int>(std::clamp<int64_t>(job.reduced.count * abreast / kTermsPerPart, 1, 64));
  }

  int attention_alignment(Type, int, int) const override { return 1; }

  // Narrow planes would leave most lanes of a vector idle.
  bool prefers_planes(const WindowShape& shape) const override {
    const bool is_flat =
        shape.input[0] == 1 && shape.output[0] == 1 && shape.kernel[0] == 1 && shape.pads_before[0] == 0;
    return is_flat && shape.output[2] >= std::min(shape.channels, 24);
  }

  Kernel kernel(const ElementwiseJob& job) override { return make_kernel(job); }
  Kernel kernel(const GatherJob& job) override { return make_kernel(job); }
  Kernel kernel(const BlendJob& job) override { return make_kernel(job); }
  Kernel kernel(const ScatterJob& job) override { return make_kernel(job); }
  Kernel kernel(const ScanJob& job) override { return make_kernel(job); }
  Kernel kernel(const ReduceJob& job) override { return make_kernel(job); }
  Kernel kernel(const RowJob& job) override { return make_kernel(job); }
  Kernel kernel(const WindowJob& job) override { return job.is_planar ? make_planar_kernel(job) : make_kernel(job); }
  Kernel kernel(const AttentionJob& job) override { return make_kernel(job); }

  void attend(Builder& builder, const CacheJob& job, std::vector<View> operands) override {
    builder.emit(operands, make_kernel(job));
  }

  bool has_product(const array&) const override { return true; }
  View product(Builder& builder, const array& node) override { return schedule_product(builder, node); }
  bool has_conv(const array& node) const override { return is_single_or_half(type_of(node)); }
  View conv(Builder& builder, const array& node) override { return schedule_conv(builder, node); }
  bool has_dense_kernel(const array& node) const override { return dense_kernel(node) != nullptr; }
  Kernel mlx_kernel(const array& node) override { return cpu::mlx_kernel(node); }
};

class Arena {
 public:
  size_t capacity() const { return capacity_; }

  std::byte* reserve(size_t size) {
    if (size > capacity_) {
      // With room to spare, since sizes tend to creep up. Pages that nobody touches cost nothing.
      memory_.reset();
      capacity_ = 0;
      memory_ = allocate_bytes(size + size / 2);
      capacity_ = size + size / 2;
    }
    return memory_.get();
  }

 private:
  Bytes memory_;
  size_t capacity_ = 0;
};

void execute(const Schedule& schedule, const Invocation& invocation, Arena& arena) {
  mx::SmallVector<void*> bases{nullptr, arena.reserve(schedule.arena_bytes)};
  std::vector<Bytes> copies;
  for (size_t i = 0; i < invocation.inputs.size(); ++i) {
    void* input = const_cast<void*>(invocation.inputs[i]);  // No step writes to an input.
    const size_t size = schedule.input_bytes[i];
    // A caller may bind one buffer as both an input and an output.
    for (size_t j = 0; j < invocation.outputs.size(); ++j) {
      if (overlap(input, size, invocation.outputs[j], schedule.output_bytes[j])) {
        input = std::memcpy(copies.emplace_back(allocate_bytes(size)).get(), input, size);
      }
    }
    bases.push_back(input);
  }
  bases.insert(bases.end(), invocation.outputs.begin(), invocation.outputs.end());

  Fault fault;
  const Frame frame{invocation.threads, &fault, invocation.timeline};
  for (const Step& step : schedule.steps) step.run({bases.data(), bases.size()}, frame);
  schedule.throw_if_failed(fault);
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(Schedule schedule, ContextPool<Arena>& arenas) : schedule_(std::move(schedule)), arenas_(arenas) {}

  void run(const Invocation& invocation) const override { execute(schedule_, invocation, *arenas_.acquire()); }
  size_t own_bytes() const override { return schedule_.own_bytes(); }
  size_t context_bytes() const override { return schedule_.arena_bytes; }

 private:
  Schedule schedule_;
  ContextPool<Arena>& arenas_;
};

class CpuBackend final : public Backend {
 public:
  std::unique_ptr<Executable> prepare(Tape tape) override {
    return std::make_unique<CpuExecutable>(schedule(std::move(tape), target_), arenas_);
  }
  void trim(size_t context_bytes) override { arenas_.trim(context_bytes); }

 private:
  CpuTarget target_;
  ContextPool<Arena> arenas_;
};

}  // namespace

std::unique_ptr<Backend> make_backend() { return std::make_unique<CpuBackend>(); }

WeightPtr evaluate(const array& node) {
  CpuTarget target;
  const Schedule steps = schedule(Tape({}, {node}), target);
  auto result = std::make_shared<Weight>(type_of(node), node.shape());
  const std::array<void*, 1> outputs{result->bytes().get()};
  Arena arena;
  execute(steps, {{}, outputs, Threads()}, arena);
  return result;
}

void copy(const View& to, std::byte* to_buffer, const View& from, const std::byte* from_buffer) {
  const auto first = [](const View& view, std::byte* buffer) { return buffer + view.offset * size_of(view.type); };
  const Operands operands{{first(to, to_buffer), first(from, const_cast<std::byte*>(from_buffer))}};
  make_kernel(copy_job(to, from))(operands, {Threads(), nullptr});
}

Kernel mlx_kernel(const array& node) {
  if (Kernel kernel = dense_kernel(node)) return kernel;
  return [call = detached(node)](const Operands& operands, const Frame&) {
    on_mlx_thread([&] {
      const auto result_count = static_cast<int>(call.outputs().size());
      Arrays inputs;
      for (const array& input : call.inputs()) {
        inputs.push_back(to_array(operands.at[result_count + inputs.size()], input.shape(), input.dtype()));
      }
      Arrays results = reapply(call, inputs, mx::default_stream(mx::Device::cpu));
      for (array& result : results) result = mx::contiguous(result);
      mx::eval(results);
      for (int i = 0; i < result_count; ++i) {
        if (results[i].size() > 0) std::memcpy(operands.at[i], results[i].data<void>(), results[i].nbytes());
      }
    });
  };
}

}  // namespace ortmlx::cpu
