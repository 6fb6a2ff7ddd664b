// A tape as a flat list of kernel calls over planned memory. Both tuned back ends run these.
#pragma once

#include "backend/steps/kernel.h"
#include "fused/check.h"

namespace ortmlx::steps {

// An offset in bytes from one of the base addresses of a run.
struct Address {
  static constexpr int kAbsolute = 0;
  static constexpr int kArena = 1;
  static constexpr int kFirstInput = 2;  // The inputs, then the outputs.

  int base;
  intptr_t offset;
};

struct Step {
  Kernel kernel;
  std::vector<Address> operands;

  void run(std::span<void* const> bases, const Frame& frame) const {
    Operands resolved{};
    for (size_t i = 0; i < operands.size(); ++i) {
      const intptr_t address = reinterpret_cast<intptr_t>(bases[operands[i].base]) + operands[i].offset;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): weights are offsets from a null base.
      resolved.at[i] = reinterpret_cast<void*>(address);
    }
    kernel(resolved, frame);
  }
};

using Checks = std::vector<fused::Check>;

struct Schedule {
  std::vector<Step> steps;
  std::vector<size_t> input_bytes;
  std::vector<size_t> output_bytes;
  size_t arena_bytes = 0;
  size_t nested_steps = 0;  // In the bodies of loops.
  size_t nested_calls = 0;  // The same, counting every trip.
  size_t part_bytes = 0;    // Of the copies of parts of weights that were made for it.
  std::shared_ptr<Checks> checks;
  std::vector<std::shared_ptr<void>> weights;  // What the absolute addresses point into.

  // Roughly, counting each step's job.
  size_t own_bytes() const { return part_bytes + (steps.size() + nested_steps) * sizeof(ElementwiseJob); }
  size_t calls() const { return steps.size() + nested_calls; }

  void throw_if_failed(const Fault& fault) const {
    if (fault.check >= 0) reject(checks->at(fault.check).message(fault.value));
  }
};

}  // namespace ortmlx::steps
