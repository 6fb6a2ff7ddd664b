// What the CUDA library offers to the rest of the provider, which loads it on demand.
#pragma once

#include "backend/backend.h"

namespace ortmlx::cuda {

constexpr auto kModuleFile = "libortmlx_cuda.so";
constexpr auto kModuleSymbol = "ortmlx_cuda_module";

struct Module {
  // Why a GPU cannot be used and what to do about it, or nothing if it can.
  std::string (*diagnose)(int device_id);
  std::unique_ptr<Backend> (*make_backend)(const GpuSettings& settings);

  // For the caller's tensors. Freeing and copying come after the work queued on the default stream.
  void* (*allocate)(int device_id, size_t size);
  void (*release)(int device_id, void* memory);
  void (*copy)(void* to, const void* from, size_t size);
};

}  // namespace ortmlx::cuda
