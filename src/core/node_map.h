// Tables keyed by the id of a traced node. Planning is mostly lookups in these, so they are flat: an insertion
// may move every entry.
#pragma once

#include <ankerl/unordered_dense.h>

namespace ortmlx {

template <class Value>
using NodeMap = ankerl::unordered_dense::map<uintptr_t, Value>;
using NodeSet = ankerl::unordered_dense::set<uintptr_t>;

// For large values, or where references must last.
template <class Value>
using StableNodeMap = ankerl::unordered_dense::segmented_map<uintptr_t, Value>;

}  // namespace ortmlx
