#include "runtime/devices.h"

#include <dlfcn.h>
#include <mlx/backend/cuda/cuda.h>
#include <mlx/backend/metal/metal.h>

#include <filesystem>

#include "backend/cpu/cpu_backend.h"
#include "backend/plain/plain_backend.h"
#include "core/mlx_thread.h"

namespace ortmlx {
namespace {

constexpr auto kUseCpu = " To run on the CPU instead, set the provider option device=cpu.";

// MLX keeps no binary interface between releases.
void require_matching_mlx() {
  const std::string built = text(MLX_VERSION_MAJOR, '.', MLX_VERSION_MINOR, '.', MLX_VERSION_PATCH);
  if (mx::version() != built) {
    fail("MLX ", mx::version(), " is loaded, but the provider needs exactly ", built,
         ". Run: pip install --force-reinstall \"onnxruntime-ep-mlx-cpp[cpu]\" (or [cuda])");
  }
}

std::unique_ptr<Backend> open_gpu(const Options& options) {
  if (mx::cu::is_available()) {
    const std::string problem = cuda_module().diagnose(options.gpu.device_id);
    if (!problem.empty()) fail("GPU ", options.gpu.device_id, " cannot be used: ", problem, kUseCpu);
    if (!options.plain) return cuda_module().make_backend(options.gpu);
  } else if (!mx::metal::is_available()) {
    fail(
        "device=gpu, but the installed MLX has no GPU back end. Run: pip uninstall -y mlx-cpu && pip install "
        "\"onnxruntime-ep-mlx-cpp[cuda]\".",
        kUseCpu);
  } else if (options.gpu.device_id != 0) {
    reject("device_id is ", options.gpu.device_id, ", but Metal has one GPU, number 0");
  }
  return plain::make_backend({mx::Device::gpu, options.gpu.device_id}, options.gpu);
}

}  // namespace

// The CUDA code is a library of its own beside this one, since it cannot load without CUDA.
const cuda::Module& cuda_module() {
  static const cuda::Module* const module = [] {
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(&open_backend), &self);
    const auto path = std::filesystem::path(self.dli_fname).replace_filename(cuda::kModuleFile);
    if (!std::filesystem::exists(path)) {
      fail(
          "this build of the provider has no CUDA back end. Install it again with ORTMLX_CUDA=ON in the "
          "environment.",
          kUseCpu);
    }
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* symbol = library == nullptr ? nullptr : dlsym(library, cuda::kModuleSymbol);
    if (symbol == nullptr) fail("the CUDA back end does not load: ", dlerror(), ".", kUseCpu);
    return static_cast<const cuda::Module*>(symbol);
  }();
  return *module;
}

void copy_elements(const HostTensor& to, const HostTensor& from) {
  if (from.count() == 0) return;
  if (to.on_device || from.on_device) cuda_module().copy(to.data(), from.data(), from.size());
  else std::memmove(to.data(), from.data(), from.size());
}

HostTensor host_copy(const HostTensor& tensor) {
  HostTensor copy = HostTensor::allocate(tensor.type, tensor.shape);
  copy_elements(copy, tensor);
  return copy;
}

std::unique_ptr<Backend> open_backend(const Options& options) {
  require_matching_mlx();
  const bool has_gpu = mx::cu::is_available() || mx::metal::is_available();
  if (options.device == Options::Device::gpu || (options.gpu_memory && options.device != Options::Device::cpu) ||
      (options.device == Options::Device::automatic && has_gpu)) {
    return open_gpu(options);
  }
  return options.plain ? plain::make_backend(mx::Device::cpu, {}) : cpu::make_backend();
}

}  // namespace ortmlx
