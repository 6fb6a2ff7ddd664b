#include "runtime/caches.h"

#include "runtime/devices.h"

namespace ortmlx {

std::vector<bool> find_cache_owners(const Graph& graph) {
  std::vector<int> readers(graph.values.size());
  std::vector<bool> is_input(graph.values.size());
  std::vector<bool> is_output(graph.values.size());
  for (const ValueId id : graph.inputs) is_input[id] = true;
  for (const ValueId id : graph.outputs) is_output[id] = true;
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.values_read()) ++readers[id];
  }
  std::vector<bool> owners;
  for (const Node& node : graph.nodes) {
    const auto& ports = ops::declaration_for(node).cache_ports;
    const auto is_private = [&](int i) {
      if (!node.has_input(ports->pasts[i]) || !node.has_output(ports->presents[i])) return false;
      const ValueId past = node.inputs[ports->pasts[i]];
      const ValueId present = node.outputs[ports->presents[i]];
      return is_input[past] && readers[past] == 1 && is_output[present] && readers[present] == 0;
    };
    owners.push_back(ports && is_private(0) && is_private(1) && ports->builder(node));
  }
  return owners;
}

HostTensor without_rows(const HostTensor& past) {
  HostTensor result{past.type, past.shape, nullptr};
  if (result.rank() == 4) result.shape[2] = 0;
  return result;
}

Shape present_shape(const HostTensor& past, const HostTensor& last_rows, int64_t total, int added) {
  if (total < added) reject("the total length is ", total, ", but ", added, " tokens are new");
  for (const int32_t last : std::span(last_rows.data<int32_t>(), last_rows.count())) {
    if (last < 0 || last >= total) reject("a sequence has ", last + int64_t{1}, " tokens, not 1 to the total, ", total);
    if (rows_before(last, added) > past.shape[2]) {
      reject("a sequence has ", rows_before(last, added), " earlier tokens, but the past has room for ", past.shape[2]);
    }
  }
  Shape shape = past.shape;
  shape[2] = std::max(shape[2], to_size(total));
  return shape;
}

Cache bind_cache(HostTensor& past, const HostTensor& present, const HostTensor& last_rows, int added) {
  const bool is_shared = past.data() == present.data() && past.shape == present.shape;
  if (past.on_device && !present.on_device) past = on_host(past);
  if (!is_shared && overlap(past.data(), past.size(), present.data(), present.size())) past = host_copy(past);
  return {.past = past.data(),
          .present = present.data(),
          .echo = nullptr,
          .past_capacity = past.shape[2],
          .present_capacity = present.shape[2],
          .last_rows = last_rows.data<int32_t>(),
          .batch = past.shape[0],
          .heads = past.shape[1],
          .added = added,
          .row_bytes = static_cast<int>(past.shape[3] * size_of(past.type)),
          .past_on_device = past.on_device,
          .present_on_device = present.on_device};
}

}  // namespace ortmlx
