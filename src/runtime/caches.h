// Hands the caller's past and present tensors to a plan by reference.
#pragma once

#include "core/cache.h"
#include "runtime/segment.h"

namespace ortmlx {

// The nodes of a partition whose pasts are inputs of it and whose presents are outputs, all used by nothing else.
std::vector<bool> find_cache_owners(const Graph& graph);

// What a plan is told of a past: its shape without any rows.
HostTensor without_rows(const HostTensor& past);

// Checks one past against the lengths of a run that adds `added` rows, and returns the shape of the present.
Shape present_shape(const HostTensor& past, const HostTensor& last_rows, int64_t total, int added);

// May replace `past` with a copy that suits the present. All three tensors must outlive the result.
Cache bind_cache(HostTensor& past, const HostTensor& present, const HostTensor& last_rows, int added);

}  // namespace ortmlx
