// Which ONNX nodes each node of a tape stands for. Kept only while a timeline is written.
#pragma once

#include <set>

#include "core/mlx.h"

namespace ortmlx {

class Origins {
 public:
  // Gives the name to `results`, and to all that they are computed from that has none yet.
  void assign(const Arrays& results, const std::string& name);

  // Gives the new nodes of a replacement the names of those that it stands in for.
  void inherit(const array& replacement, const array& replaced);

  // In the order of the model.
  std::vector<std::string> names(const array& node) const;

 private:
  struct Entry {
    array node;  // Held so that its id is not used again.
    std::set<size_t> names;
  };

  // Adds entries, and returns the ids of those that are new and of the known nodes that they read.
  std::pair<std::vector<uintptr_t>, std::set<uintptr_t>> enter(Arrays pending);

  std::vector<std::string> names_;
  NodeMap<Entry> entries_;
};

}  // namespace ortmlx
