// A segment that appends to its pasts, as two: a small one that is planned for each length, and the rest, whose one
// plan takes the pasts by reference.
#pragma once

#include <deque>

#include "runtime/layers.h"
#include "runtime/stencil.h"

namespace ortmlx {

// The prelude traces the first layer of each family at the true length. That yields the masks, and the stencils that
// stand for the layers in the body. Since the number of those stencils is part of the body's signature, no plan
// is ever used at a length at which a layer would do anything else.
class Decoder {
 public:
  // The graph and the segment must outlive the decoder.
  Decoder(const Graph& graph, const Segment& segment, Layers layers);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // They must all have one shape.
  const std::vector<ValueId>& pasts() const { return pasts_; }

  // The prelude passes some values to the body that the graph does not have.
  const Segment& prelude() const { return prelude_; }
  const Segment& body() const { return body_; }

  // Traces one of the two. There are no results for shapes at which only the whole segment will do.
  Arrays trace(const Segment& part, const Arrays& arguments, Folder& folder, Origins* origins) const;

 private:
  // Of the values that the prelude adds. The terms of each family follow.
  enum Added : uint8_t { kNumber, kLastRows, kTotal, kFirstTerm };

  struct Edition {
    Recipe recipe;
    std::vector<Stencil> stencils;  // For each family.
  };

  Member stand_in(const Member& member, Node node, ops::Lowering lowering);
  Member probe();
  Member call(size_t family, const Layer& layer);
  Arrays lower_probe(const ops::Inputs& in);
  Stencil cut_stencil(size_t family, Arrays inputs, Arrays& terms) const;
  int64_t number_of(std::vector<Stencil> stencils);

  Graph graph_;  // The values of the model and the added ones, without nodes.
  ValueId first_added_;
  std::deque<Node> stand_ins_;
  std::vector<Family> families_;
  std::vector<Segment> first_layers_;
  std::vector<ValueId> pasts_;
  Segment prelude_, body_;
  std::map<int64_t, Edition> editions_;  // The latest few, by number. They belong to the MLX thread.
};

}  // namespace ortmlx
