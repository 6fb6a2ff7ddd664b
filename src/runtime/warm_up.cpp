#include "runtime/warm_up.h"

#include <ranges>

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
  const std::vector<KeySource> keys = runner.keys();
  const auto seeds =
      keys | std::views::transform([](const KeySource& key) { return key->load(); }) | std::ranges::to<std::vector>();
  // Ones suit masks and divisors, and zeros suit the indices of a table with one row.
  for (const int value : {1, 0}) {
    try {
      run_with(value);
      break;
    } catch (const std::invalid_argument& error) {
      if (value == 0) reject("option 'warm_up' ran the model on ones and on zeros, and both failed: ", error.what());
    }
  }
  for (size_t i = 0; i < keys.size(); ++i) *keys[i] = seeds[i];
}

}  // namespace ortmlx
