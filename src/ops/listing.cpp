// The declarations as text, from which the table in the docs is made.
#include "ops/registry.h"

// A line for each declaration: domain, name, first and last opset, and where it runs, separated by commas.
extern "C" const char* ortmlx_list_operators() {
  static const std::string listing = [] {
    std::string lines;
    for (const auto& entry : ortmlx::ops::registry().declarations()) {
      lines += ortmlx::text(entry.domain, ',', entry.name, ',', entry.first_opset, ',', entry.last_opset, ',',
                            entry.builder ? "device" : "host", '\n');
    }
    return lines;
  }();
  return listing.c_str();
}
