// The tensors that a caller keeps on a GPU. See Module.
#pragma once

#include <cstddef>

namespace ortmlx::cuda {

void* allocate_for_caller(int id, size_t size);
void release_for_caller(int id, void* memory);
void copy_for_caller(void* to, const void* from, size_t size);

}  // namespace ortmlx::cuda
