// What the operators of ai.onnx.ml share.
#pragma once

#include "fused/statistics.h"
#include "ops/registry.h"

namespace ortmlx::ops {

// As float32 [examples, features].
inline array examples(const array& x) {
  return singles(x.ndim() == 1 ? mx::expand_dims(x, 0) : with_rank(x, 2, "the input"));
}

// An attribute with one entry, or one for each feature.
template <class Values>
array per_feature(const Values& values, const array& x, mx::Dtype dtype) {
  const array entries = table(values, dtype);
  return values.size() == 1 ? mx::reshape(entries, {}) : with_shape(entries, {x.shape(-1)}, "a list of attributes");
}

inline array matrix(const std::vector<float>& values, int columns) {
  return mx::reshape(table(values, mx::float32), {-1, columns});
}

inline std::function<array(const array&)> post_transform(const Node& node) {
  return [name = node.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"})](const array& x) {
    if (name == "NONE") return x;
    if (name == "LOGISTIC") return mx::sigmoid(x);
    return fused::softmax(name == "SOFTMAX" ? x : mx::where(x == scalar_like(0, x), lowest(x.dtype()), x), 1);
  };
}

}  // namespace ortmlx::ops
