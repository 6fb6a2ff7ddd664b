// The provider's options.
#pragma once

#include <map>
#include <string>

#include "backend/backend.h"

namespace ortmlx {

using OptionEntries = std::map<std::string, std::string>;

struct Options {
  enum class Device : uint8_t { automatic, gpu, cpu };

  Device device = Device::automatic;
  bool plain = false;
  GpuSettings gpu;
  size_t cache_limit_bytes = size_t{2} << 30U;
  int64_t max_loop_trips = 10'000'000;

  // An unknown key or value is an error that lists the valid ones.
  static Options parse(const OptionEntries& entries);
};

}  // namespace ortmlx
