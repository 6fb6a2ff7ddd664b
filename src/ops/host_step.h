// Operators that run on the host between plans: those whose results have a size that depends on data, those
// that are sequential by nature, and those that handle sequences.
#pragma once

#include <functional>

#include "core/host_value.h"
#include "core/threads.h"

namespace ortmlx::ops {

// Lowers a whole loop, given its inputs and a function that lowers one call of its body. Returns no arrays to decline.
using LoopLowering = std::function<Arrays(const Arrays& inputs, const std::function<Arrays(const Arrays&)>& body)>;

struct HostCall {
  HostValues inputs;
  const Threads& threads;
  // Runs the graph in an attribute on its formal inputs.
  std::function<HostValues(std::string_view attribute, HostValues arguments)> run_body;
  // Runs all trips as one plan, unless the graph in the attribute `body` needs the host or the lowering declines.
  std::function<std::optional<HostValues>(const HostValues& inputs, int64_t trips, const LoopLowering&)> run_whole;
  int64_t max_loop_trips;

  bool has(size_t index) const { return index < inputs.size() && inputs[index].index() != 0; }
  const HostTensor& operator[](size_t index) const { return as_tensor(inputs.at(index)); }
  const Sequence& sequence(size_t index) const { return as_sequence(inputs.at(index)); }

  template <class T>
  T only_or(size_t index, T fallback) const {
    return has(index) ? (*this)[index].only<T>() : fallback;
  }
};

using HostStep = std::function<HostValues(const HostCall&)>;

}  // namespace ortmlx::ops
