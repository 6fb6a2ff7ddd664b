// Shared, uninitialised host memory, aligned for any vector instruction.
#pragma once

#include <cstddef>
#include <memory>

namespace ortmlx {

using Bytes = std::shared_ptr<std::byte>;

Bytes allocate_bytes(size_t size);

}  // namespace ortmlx
