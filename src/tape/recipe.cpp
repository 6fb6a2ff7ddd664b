#include "tape/recipe.h"

#include "tape/tape.h"

namespace ortmlx {

Recipe::Recipe(const Arrays& results) {
  const Tape tape({}, results);
  NodeMap<size_t> positions;
  for (const array& node : tape.nodes()) {
    Step& step = steps_.emplace_back(node.primitive_ptr(), node.shape(), node.dtype());
    for (const array& input : node.inputs()) step.operands.push_back(positions.at(input.id()));
    for (const array& output : node.outputs()) positions.emplace(output.id(), positions.size());
    hash_ = hash_ * 31 + node.size();
  }
  for (const array& result : results) results_.push_back(positions.at(result.id()));
}

bool Recipe::Step::operator==(const Step& other) const {
  return std::string_view(primitive->name()) == other.primitive->name() && shape == other.shape &&
         dtype == other.dtype && operands == other.operands && primitive->is_equivalent(*other.primitive);
}

}  // namespace ortmlx
