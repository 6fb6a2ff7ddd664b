// Choosing the back end that the options and the installed MLX call for.
#pragma once

#include "runtime/options.h"

namespace ortmlx {

// Throws, with the cause and the remedy, rather than run on a device that was not asked for.
std::unique_ptr<Backend> open_backend(const Options& options);

}  // namespace ortmlx
