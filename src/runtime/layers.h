// Finds what depends on the length of the past, in a decoder that appends to its pasts rather than write into them.
#pragma once

#include "runtime/segment.h"

namespace ortmlx {

// The nodes from a pair of pasts to where keys and values meet, and those that make their mask.
struct Layer {
  std::vector<const Member*> members;      // In the last, they meet.
  std::array<ValueId, 2> pasts, presents;  // Of the keys and the values.
  std::vector<ValueId> operands;           // What it reads that does not depend on the length.
  std::vector<ValueId> results;            // The outputs of the last member, but for presents.
};

// Layers that do the same to their pasts and operands.
struct Family {
  enum class Role : uint8_t {
    shared,  // One value for all layers, which a mask may be made from.
    known,   // Follows from shapes and weights.
    data,
  };

  std::vector<Layer> layers;
  std::vector<Role> roles;  // Of the operands.
};

struct Layers {
  std::vector<Family> families;
  std::vector<const Member*> others;  // What does not depend on the length, and the last member of each layer.
};

// Nothing unless all the pasts of the segment are read by layers alone. That a layer is attention, and that its
// results keep their shapes as the past grows, is still to be checked for each length.
std::optional<Layers> find_layers(const Graph& graph, const Segment& segment);

}  // namespace ortmlx
