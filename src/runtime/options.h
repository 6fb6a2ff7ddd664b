// The provider's options.
#pragma once

#include <map>
#include <string>

#include "backend/backend.h"

namespace ortmlx {

// The session's configuration: keys, with their prefixes, and values.
using SessionEntries = std::map<std::string, std::string>;

constexpr std::string_view kOptionPrefix = "ep.mlxexecutionprovider.";

struct Options {
  enum class Device : uint8_t { automatic, gpu, cpu };
  using InputShapes = std::map<std::string, Shape>;

  Device device{};
  GpuSettings gpu;
  bool plain{}, gpu_memory{}, half_precision{}, verbose{}, claim_debug{};
  size_t cache_limit_bytes{};
  int64_t max_loop_trips{};
  std::vector<InputShapes> warm_up;
  std::string trace;

  // An option comes from its own key, else its alias, else the environment. An unknown key or value is an error
  // that lists the valid ones.
  static Options parse(const SessionEntries& entries);
};

}  // namespace ortmlx
