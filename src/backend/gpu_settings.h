// The options that reach a back end for a GPU.
#pragma once

#include <string>

namespace ortmlx {

struct GpuSettings {
  int device_id = 0;
  bool allow_tf32 = false;
  bool deterministic = false;
  bool replays = true;
  std::string tuning_cache;
};

}  // namespace ortmlx
