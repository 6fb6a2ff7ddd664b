// Evaluates, while planning, whatever depends only on constants and the signature.
#pragma once

#include <unordered_map>

#include "core/weight.h"
#include "tape/recipe.h"
#include "tape/tape.h"

namespace ortmlx {

// Remembers how each large result was made, so that the plans of a model share it. Belongs to the MLX
// thread.
class Folder {
 public:
  // Turns `node`, which must not depend on a placeholder, into a constant.
  void fold(const array& node);

  // Folds every constant subexpression. Views of constants stay views, since they cost nothing.
  void fold(Tape& tape);

 private:
  struct Result {
    Recipe recipe;
    std::weak_ptr<Weight> weight;
  };

  WeightPtr shared_result(const array& node);
  void forget_unused();

  std::unordered_multimap<size_t, Result> results_;
  size_t folds_until_sweep_ = 0;
};

}  // namespace ortmlx
