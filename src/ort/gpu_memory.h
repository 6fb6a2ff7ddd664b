// The memory of NVIDIA GPUs as ONNX Runtime wants it described, allocated and copied.
#pragma once

#include "ort/api.h"

namespace ortmlx::ort {

// Lives as long as the process, since ONNX Runtime keeps the pointer. Starts no driver.
const OrtMemoryInfo* gpu_memory_info(int device_id);

OrtAllocator* make_gpu_allocator(const OrtMemoryInfo* info);
void release_gpu_allocator(OrtAllocator* allocator);

// Frees itself when ONNX Runtime releases it.
OrtDataTransferImpl* make_gpu_transfer();

// Whether a tensor is in the memory of a GPU. Refuses one that is on another GPU than `device_id`.
bool is_on_gpu(const OrtValue* tensor, int device_id);

}  // namespace ortmlx::ort
