// Remembers on disk which of several candidates was fastest. A damaged or unwritable folder costs only time.
#pragma once

#include <functional>
#include <string>

namespace ortmlx::cuda {

// The number below `count` that is stored for `key`, or else what `choose` returns, which is then stored.
size_t remembered_choice(const std::string& folder, const std::string& key, size_t count,
                         const std::function<size_t()>& choose);

}  // namespace ortmlx::cuda
