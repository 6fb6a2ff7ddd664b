// The linear models and the preprocessing of ai.onnx.ml.
#include "fused/check.h"
#include "fused/product.h"
#include "fused/ranking.h"
#include "ops/arithmetic.h"
#include "ops/features.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

std::function<array(const array&)> linear_model(const Node& node) {
  return [coefficients = node.numbers("coefficients"), intercepts = node.numbers("intercepts")](const array& input) {
    const array x = examples(input);
    const array scores = fused::product(x, mx::transpose(matrix(coefficients, x.shape(1))));
    return intercepts.empty() ? scores : scores + per_feature(intercepts, scores, mx::float32);
  };
}

Lowering linear_classifier(const Node& node) {
  return [model = linear_model(node), transform = post_transform(node),
          labels = node.integers("classlabels_ints")](const Inputs& in) {
    array scores = model(in[0]);
    // A single score stands for two classes.
    if (scores.shape(1) == 1) scores = mx::concatenate({-scores, scores}, 1);
    const array names =
        with_shape(labels.empty() ? positions(2) : constant(labels), {scores.shape(1)}, "classlabels_ints");
    return Arrays{mx::take(names, mx::squeeze(fused::top_positions(scores, 1, /*largest=*/true), 1)),
                  transform(scores)};
  };
}

// Of a LabelEncoder, from whichever attribute holds it.
array listed(const Node& node, const std::string& prefix, mx::Dtype dtype) {
  if (const auto tensor = node.find<WeightPtr>(prefix + "_tensor"))
    return mx::astype(mx::flatten(constant(*tensor)), dtype);
  if (prefix == "default") {
    return is_float(type_of(dtype)) ? scalar(node.number("default_float", -0.0F), dtype)
                                    : scalar(node.integer("default_int64", -1), dtype);
  }
  return is_float(type_of(dtype)) ? table(node.numbers(prefix + "_floats"), dtype)
                                  : table(node.integers(prefix + "_int64s"), dtype);
}

Lowering label_encoder(const Node& node) {
  return [node](const Inputs& in) {
    const mx::Dtype dtype = dtype_of(node.output_types[0]);
    const array keys = listed(node, "keys", in[0].dtype());
    const array values = with_shape(listed(node, "values", dtype), keys.shape(), "the values");
    const array otherwise = mx::reshape(listed(node, "default", dtype), {});
    if (keys.size() == 0 || in[0].size() == 0) return mx::broadcast_to(otherwise, in[0].shape());
    // The sort is stable, so of equal keys the last is found.
    const array order = mx::argsort(keys);
    const array sorted = mx::take(keys, order);
    const array x = mx::flatten(in[0]);
    const array at = mx::maximum(count_not_above(sorted, x) - integer(1), integer(0));
    const array key = mx::take(sorted, at);
    const array is_found = x == key || (mx::isnan(x) && mx::isnan(key));
    return mx::reshape(mx::where(is_found, mx::take(mx::take(values, order), at), otherwise), in[0].shape());
  };
}

Lowering one_hot_encoder(const Node& node) {
  return [categories = node.integers("cats_int64s"), allows_unknown = node.flag("zeros", true)](const Inputs& in) {
    const array x = mx::astype(in[0], mx::int64);
    const array hits = mx::expand_dims(x, -1) == constant(categories);
    if (allows_unknown || x.size() == 0) return singles(hits);
    const array known = fused::checked_nonzero(mx::astype(mx::any(hits, -1, /*keepdims=*/true), mx::int32),
                                               in.node() + ": a category is unknown");
    return singles(hits) * singles(known);
  };
}

Lowering imputer(const Node& node) {
  return [node](const Inputs& in) {
    const array& x = in[0];
    if (!is_float(type_of(x))) {
      return mx::where(x == scalar_like(node.integer("replaced_value_int64", 0), x),
                       per_feature(node.integers("imputed_value_int64s"), x, x.dtype()), x);
    }
    const float missing = node.number("replaced_value_float", 0);
    return mx::where(std::isnan(missing) ? mx::isnan(x) : x == scalar_like(missing, x),
                     per_feature(node.numbers("imputed_value_floats"), x, x.dtype()), x);
  };
}

Lowering normalizer(const Node& node) {
  return [norm = node.choice("norm", {"MAX", "L1", "L2"})](const Inputs& in) {
    array x = singles(in[0]);
    if (x.size() == 0) return x;
    const array size =
        norm == "MAX" ? mx::max(x, -1, true)
                      : (norm == "L1" ? mx::sum(mx::abs(x), -1, true) : mx::sqrt(mx::sum(mx::square(x), -1, true)));
    return mx::where(size == scalar_like(0, x), x, x / size);
  };
}

Lowering feature_vectorizer(const Node& node) {
  return [widths = to_shape(node.integers("inputdimensions"))](const Inputs& in) {
    Arrays parts = in.all();
    if (parts.size() != widths.size()) reject("inputdimensions needs one entry for each input");
    for (size_t i = 0; i < parts.size(); ++i) {
      const array x = examples(parts[i].ndim() > 2 ? mx::flatten(parts[i], 1) : parts[i]);
      parts[i] = pad_axis(x, 1, 0, widths[i] - x.shape(1), scalar_like(0, x));
    }
    return mx::concatenate(parts, 1);
  };
}

}  // namespace

void declare_machine_learning(Registry& op) {
  const auto ml = [&](const char* name) -> Declaration& { return op(name, kMl).opsets(1, 1); };
  ml("ArrayFeatureExtractor").lower([](const Inputs& in) {
    const array x = mx::atleast_2d(in[0]);
    return mx::take(x, fused::checked_indices(mx::flatten(in[1]), x.shape(-1), in.node()), -1);
  });
  ml("Binarizer").build([](const Node& node) {
    return [threshold = node.number("threshold", 0)](const Inputs& in) {
      const array x = is_float(type_of(in[0])) ? in[0] : mx::astype(in[0], mx::float64);
      return mx::astype(x > scalar_like(threshold, x), in[0].dtype());
    };
  });
  ml("Scaler").build([](const Node& node) {
    return [offset = node.numbers("offset"), scale = node.numbers("scale")](const Inputs& in) {
      const array x = in[0].dtype() == mx::float64 ? in[0] : singles(in[0]);
      return singles((x - per_feature(offset, x, x.dtype())) * per_feature(scale, x, x.dtype()));
    };
  });
  ml("LinearRegressor").build([](const Node& node) {
    return [model = linear_model(node), transform = post_transform(node),
            targets = node.count("targets", 1)](const Inputs& in) {
      const array scores = model(in[0]);
      if (scores.shape(1) != targets) reject("the coefficients do not fit ", targets, " targets");
      return transform(scores);
    };
  });
  ml("LinearClassifier").build(linear_classifier);
  ml("LabelEncoder").opsets(2, 4).build(label_encoder);
  ml("OneHotEncoder").build(one_hot_encoder);
  ml("Imputer").build(imputer);
  ml("Normalizer").build(normalizer);
  ml("FeatureVectorizer").build(feature_vectorizer);
}

}  // namespace ortmlx::ops
