// Where a schedule's tensors lie in a context's device memory: inputs, outputs, then the arena.
#pragma once

#include "backend/steps/schedule.h"

namespace ortmlx::cuda {

struct Layout {
  static constexpr size_t kAlignment = 256;

  // Up to this size a kernel within the graph moves the tensors of a side. Beyond it the copy engine does.
  static constexpr size_t kLargestForKernel = size_t{1} << 20U;

  // Pinned memory is scarce, so the driver stages anything larger.
  static constexpr size_t kLargestStaged = size_t{256} << 20U;

  enum class Route : uint8_t {
    kernel,  // Through staging memory, which holds the tensors at the same offsets.
    chunks,  // The same, while the host's threads work on other chunks.
    list,    // By a TransferList.
    driver,  // Each tensor from wherever it is.
  };

  // The tensors of one direction.
  struct Side {
    std::vector<size_t> offsets, sizes;
    size_t begin, end;

    Side(const std::vector<size_t>& tensor_sizes, size_t first_offset)
        : sizes(tensor_sizes), begin(first_offset), end(first_offset) {
      for (const size_t size : sizes) offsets.push_back(std::exchange(end, end + round_up(size, kAlignment)));
    }

    size_t size() const { return end - begin; }
  };

  Layout(const steps::Schedule& schedule, bool has_device_tensors)
      : inputs(schedule.input_bytes, 0),
        outputs(schedule.output_bytes, inputs.end),
        size(outputs.end + schedule.arena_bytes),
        is_staged(!has_device_tensors && outputs.end <= kLargestStaged) {}

  Route route(const Side& side) const {
    if (side.size() <= kLargestForKernel) return is_staged ? Route::kernel : Route::list;
    return is_staged ? Route::chunks : Route::driver;
  }

  Side inputs, outputs;
  size_t size;
  bool is_staged;
};

}  // namespace ortmlx::cuda
