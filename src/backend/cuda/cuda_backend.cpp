// The CUDA back end, and the entry point of its library.
#include <cstdlib>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/caller_memory.h"
#include "backend/cuda/executable.h"
#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/mlx_steps.h"
#include "backend/cuda/module.h"
#include "backend/cuda/products.h"
#include "backend/cuda/range.h"
#include "fused/product.h"

namespace ortmlx::cuda {
namespace {

using namespace steps;

// A graph holds every trip of a loop, so longer loops are launched kernel by kernel.
constexpr size_t kMostRecordedLoopCalls = 8192;

// Schedules one tape.
class CudaTarget final : public Target {
 public:
  explicit CudaTarget(const Gpu& gpu) : gpu_(gpu) {}

  bool uses_host() const { return uses_host_; }

  Type storage(Type type) const override { return type; }
  HostCopy host_copy() const override { return cpu::copy; }

  std::shared_ptr<void> resident(Weight& weight) override {
    return weight.form(text("cuda:", gpu_.id), [&] {
      auto memory = allocate_on_device(weight.size());
      copy_now(memory.get(), weight.bytes().get(), weight.size());
      weight.release([memory, size = weight.size()](std::byte* bytes) { copy_now(bytes, memory.get(), size); });
      return memory;
    });
  }

  int reduction_parts(const ReduceJob& job) const override {
    const int64_t terms_per_part = job.along_kept ? 512 : 8192;
    const int64_t blocks = ceil_div<int64_t>(job.kept.count, job.along_kept ? 16 : 1);
    return static_cast<int>(
        std::max<int64_t>(std::min(job.reduced.count / terms_per_part, 8 * int64_t{gpu_.multiprocessors} / blocks), 1));
  }

  int attention_alignment(Type type, int depth, int width) const override {
    const int length = vector_length(type);
    const bool fits = depth % length == 0 && width % length == 0 && std::max(depth, width) <= kWidestHead;
    return is_half(type) && fits ? length : 0;
  }

  bool prefers_planes(const WindowShape&) const override { return false; }

  Kernel kernel(const ElementwiseJob& job) override { return make_kernel(job); }
  Kernel kernel(const GatherJob& job) override { return make_kernel(job); }
  Kernel kernel(const BlendJob& job) override { return make_kernel(job); }
  Kernel kernel(const ScatterJob& job) override { return make_kernel(job, gpu_.settings.deterministic); }
  Kernel kernel(const ScanJob& job) override { return make_kernel(job); }
  Kernel kernel(const ReduceJob& job) override { return make_kernel(job); }
  Kernel kernel(const RowJob& job) override { return make_kernel(job); }
  Kernel kernel(const WindowJob& job) override { return make_kernel(job); }
  Kernel kernel(const AttentionJob& job) override { return make_kernel(gpu_, job); }

  void attend(Builder& builder, const CacheJob& job, std::vector<View> operands) override {
    const int token_splits = next_token_splits(gpu_, job);
    const int splits = token_splits > 0 ? token_splits : cache_splits(gpu_, job);
    if (splits > 1) {
      const int units = job.batch * job.queries * job.heads;
      operands.push_back(builder.allocate(Type::f32, {units, splits, floats_in_part(job.size)}));
    }
    const bool starts_early = std::ranges::all_of(std::array{CacheJob::kLastRows, CacheJob::kCosines, CacheJob::kSines},
                                                  [&](int operand) { return builder.is_settled(operands[operand]); });
    builder.emit(operands,
                 token_splits > 0 ? make_next_token_kernel(job, splits, starts_early) : make_kernel(gpu_, job));
  }

  Kernel observed(Kernel kernel, const std::string& name) const override {
    return [=](const Operands& operands, const steps::Frame& frame) {
      const ProfilerRange range(frame.timeline, name.c_str());
      kernel(operands, frame);
      if (frame.timeline != nullptr) check(cudaStreamSynchronize(Frame::of(frame).queue.stream()));
    };
  }

  bool has_product(const array& node) const override {
    return is_float(type_of(node)) || is(node, fused::ByteProduct::kName);
  }
  bool has_projection(const array& node) const override { return cuda::has_projection(node); }
  View product(Builder& builder, const array& node) override { return schedule_product(gpu_, builder, node); }
  bool has_conv(const array& node) const override { return is_single_or_half(type_of(node)) && node.ndim() <= 5; }
  View conv(Builder& builder, const array& node) override { return schedule_conv(gpu_, builder, node); }

  Kernel mlx_kernel(const array& node) override {
    if (!needs_cpu(node)) return device_step(gpu_, node);
    uses_host_ = true;
    return host_step(node);
  }

 private:
  const Gpu& gpu_;
  bool uses_host_ = false;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const GpuSettings& settings) : gpu_(settings) {}

  std::unique_ptr<Executable> prepare(Tape tape) override {
    const CurrentDevice device(gpu_.id);
    CudaTarget target(gpu_);
    Schedule steps = schedule(std::move(tape), target);
    const bool is_recordable =
        gpu_.settings.replays && !target.uses_host() && steps.nested_calls <= kMostRecordedLoopCalls;
    return std::make_unique<CudaExecutable>(std::move(steps), is_recordable, gpu_, contexts_);
  }

  bool reads_gpu_memory() const override { return true; }
  int runs_until_warm() const override { return CudaExecutable::kTuningRun + 1; }
  void trim(size_t context_bytes) override { contexts_.trim(context_bytes); }

 private:
  Gpu gpu_;
  ContextPool<Context> contexts_;
};

std::unique_ptr<Backend> make_backend(const GpuSettings& settings) { return std::make_unique<CudaBackend>(settings); }

std::string diagnose(int device_id) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver) return "the NVIDIA driver is missing or too old. Install 580 or newer.";
  if (error != cudaSuccess) return text(cudaGetErrorString(error), ". Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  if (device_id >= count) return text("device_id must be below ", count, ", the number of visible GPUs.");
  const CurrentDevice device(device_id);
  if (const cudaError_t opening = cudaFree(nullptr); opening != cudaSuccess) {
    return text(cudaGetErrorString(opening), ". Check with nvidia-smi whether other programs hold it.");
  }
  if (!has_kernels()) return "this build has no kernels for it. They need compute capability 8.0 or later.";
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (const char* graphs = std::getenv("MLX_USE_CUDA_GRAPHS");
      graphs != nullptr && std::strtol(graphs, nullptr, 10) == 0) {
    return "MLX_USE_CUDA_GRAPHS turns off the graphs that runs are recorded in. Remove it from the environment.";
  }
  return {};
}

}  // namespace
}  // namespace ortmlx::cuda

extern "C" const ortmlx::cuda::Module ortmlx_cuda_module{
    ortmlx::cuda::diagnose, ortmlx::cuda::make_backend, ortmlx::cuda::allocate_for_caller,
    ortmlx::cuda::release_for_caller, ortmlx::cuda::copy_for_caller};
