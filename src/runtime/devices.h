// Choosing the back end that the options and the installed MLX call for, and moving tensors off its device.
#pragma once

#include "backend/cuda/module.h"
#include "core/host_value.h"
#include "runtime/options.h"

namespace ortmlx {

// Throws, with the cause and the remedy, rather than run on a device that was not asked for.
std::unique_ptr<Backend> open_backend(const Options& options);

// Loads the CUDA library on first use.
const cuda::Module& cuda_module();

// All of `from` to the start of `to`, wherever each is.
void copy_elements(const HostTensor& to, const HostTensor& from);

HostTensor host_copy(const HostTensor& tensor);
inline HostTensor on_host(const HostTensor& tensor) { return tensor.on_device ? host_copy(tensor) : tensor; }

}  // namespace ortmlx
