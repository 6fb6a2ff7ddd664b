// A traced graph that can be applied to other arrays.
#pragma once

#include "tape/recipe.h"

namespace ortmlx {

struct Stencil {
  Arrays formals;  // Placeholders, and constants that an argument must equal.
  Arrays results;

  // Refuses arguments that do not fit. Those for constants must be known while planning.
  Arrays applied(const Arrays& arguments) const;

  // Whatever the results need that does not depend on the formals gets a new formal, unless it is a constant.
  // Returns those terms. Refuses results that depend on a `barred` placeholder.
  Arrays cut_out_terms(std::span<const array> barred);
};

}  // namespace ortmlx
