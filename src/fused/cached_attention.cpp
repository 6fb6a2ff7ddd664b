#include "fused/cached_attention.h"

namespace ortmlx::fused {

Arrays CachedAttention::apply(Settings settings, const Arrays& inputs) {
  const array& queries = inputs[0];
  const array& keys = inputs[1];
  const Shape present{keys.shape(0), keys.shape(1), keys.shape(2), 0};
  return array::make_arrays(
      {{queries.shape(0), queries.shape(2), queries.shape(1), queries.shape(3)}, present, present},
      std::vector(3, queries.dtype()), std::make_shared<CachedAttention>(std::move(settings)), inputs);
}

}  // namespace ortmlx::fused
