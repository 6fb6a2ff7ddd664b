#include "runtime/warm_up.h"

namespace ortmlx {

void warm_up(const GraphRunner& runner, const Options::InputShapes& shapes, int runs) {
  const Graph& graph = runner.graph();
  const auto run_with = [&](int value) {
    HostValues inputs;
    for (const ValueId id : graph.inputs) {
      const auto shape = shapes.find(graph.values[id].name);
      if (shape == shapes.end()) return;
      const HostTensor tensor = HostTensor::allocate(carrier_of(graph.values[id].type), shape->second);
      with_host_type(tensor.type, [&]<class T>(T) { std::fill_n(tensor.data<T>(), tensor.count(), T(value)); });
      inputs.emplace_back(tensor);
    }
    for (int run = 0; run < runs; ++run) runner.run(inputs, Threads());
  };
  // Ones suit masks and divisors, and zeros suit the indices of a table with one row.
  try {
    run_with(1);
  } catch (const std::invalid_argument&) {
    run_with(0);
  }
}

}  // namespace ortmlx
