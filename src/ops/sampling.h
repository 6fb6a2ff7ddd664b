// Interpolation between the pixels around points, which are given in pixels.
#pragma once

#include "ops/value.h"

namespace ortmlx::ops {

// The pixels that count for each point along one axis. The first axis runs over them, and the others broadcast.
struct Taps {
  array index, weight, is_inside;
};

// `images` is [batch, spatial..., channels], and `chosen` numbers the image of each point. The result is in float32
// or float64, and has the points' shape followed by the channels.
array blend(const array& images, const array& chosen, const std::vector<Taps>& taps);

struct Sampler {
  std::string mode = "linear";
  std::string padding = "zeros";
  bool aligns_corners = false;

  Taps taps_along(const array& given, int size) const;

  // Each of `points` has the batch first.
  array operator()(const array& images, const Arrays& points) const;
};

}  // namespace ortmlx::ops
