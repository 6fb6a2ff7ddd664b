// How some arrays are made, in a form that can be compared.
#pragma once

#include "core/mlx.h"

namespace ortmlx {

// Placeholders count as equal if they are used alike.
class Recipe {
 public:
  explicit Recipe(const Arrays& results);

  size_t hash() const { return hash_; }
  bool operator==(const Recipe&) const = default;

 private:
  struct Step {
    std::shared_ptr<mx::Primitive> primitive;
    Shape shape;
    mx::Dtype dtype;
    std::vector<size_t> operands;

    bool operator==(const Step& other) const;
  };

  size_t hash_ = 0;
  std::vector<size_t> results_;
  std::vector<Step> steps_;
};

}  // namespace ortmlx
