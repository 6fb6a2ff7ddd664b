// Operators that run on the host between plans: those whose results have a size that depends on data, those
// that are sequential by nature, and those that handle sequences.
#pragma once

#include <functional>

#include "core/host_value.h"
#include "core/threads.h"

namespace ortmlx::ops {

struct HostCall {
  HostValues inputs;
  const Threads& threads;
  // Runs the graph in an attribute on its formal inputs.
  std::function<HostValues(std::string_view attribute, HostValues arguments)> run_body;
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
