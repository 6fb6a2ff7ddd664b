// The numeric operators of ai.onnx.ml.
#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/ranking.h"
#include "fused/statistics.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

array singles(const array& x) { return mx::astype(x, mx::float32); }

// As float32 [examples, features].
array examples(const array& x) { return singles(x.ndim() == 1 ? mx::expand_dims(x, 0) : with_rank(x, 2, "the input")); }

// An attribute with one entry, or one for each feature.
template <class Values>
array per_feature(const Values& values, const array& x, mx::Dtype dtype) {
  const array entries = table(values, dtype);
  return values.size() == 1 ? mx::reshape(entries, {}) : with_shape(entries, {x.shape(-1)}, "a list of attributes");
}

array matrix(const std::vector<float>& values, int columns) {
  return mx::reshape(table(values, mx::float32), {-1, columns});
}

std::function<array(const array&)> post_transform(const Node& node) {
  return [name = node.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"})](const array& x) {
    if (name == "NONE") return x;
    if (name == "LOGISTIC") return mx::sigmoid(x);
    return fused::softmax(name == "SOFTMAX" ? x : mx::where(x == scalar_like(0, x), lowest(x.dtype()), x), 1);
  };
}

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

// The kernel between each example and each support vector, or the examples themselves if there are none.
std::function<array(const array&)> svm_kernel(const Node& node) {
  std::vector<float> parameters = node.numbers("kernel_params");
  parameters.resize(3);
  return [parameters, kernel = node.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"}),
          vectors = node.numbers("support_vectors")](const array& input) {
    const array x = examples(input);
    const auto c = [&](double value) { return scalar_like(value, x); };
    if (vectors.empty()) return x;
    if (kernel == "RBF") return mx::exp(c(-parameters[0]) * fused::squared_distances(x, matrix(vectors, x.shape(1))));
    const array products = fused::product(x, mx::transpose(matrix(vectors, x.shape(1))));
    const array affine = products * c(parameters[0]) + c(parameters[1]);
    return kernel == "LINEAR" ? products : (kernel == "POLY" ? mx::power(affine, c(parameters[2])) : mx::tanh(affine));
  };
}

Lowering svm_regressor(const Node& node) {
  node.choice("post_transform", {"NONE"});
  return [kernel = svm_kernel(node), coefficients = node.numbers("coefficients"), rho = node.numbers("rho"),
          is_one_class = node.flag("one_class")](const Inputs& in) {
    const auto c = [](double value) { return scalar(value, mx::float32); };
    const array y = fused::product(kernel(in[0]), matrix(coefficients, 1)) + c(rho.at(0));
    return is_one_class ? mx::where(y > c(0), c(1), c(-1)) : y;
  };
}

// The class probabilities that best explain `wins` [examples, i, j], the chance that i beats j: the second
// method of Wu, Lin and Weng (2004). Its system is positive definite, so elimination needs no pivoting.
array coupled(const array& wins, const array& identity) {
  const int classes = wins.shape(1);
  const array losses = mx::swapaxes(wins, 1, 2);
  const array one = scalar_like(1, wins);
  array system = identity * mx::sum(mx::square(losses), 2, /*keepdims=*/true) - wins * losses + one;
  system = pad_axis(system, 2, 0, 1, one);
  for (int k = 0; k < classes; ++k) {
    const array row = slice_axis(system, 1, k, k + 1);
    const array factors = slice_axis(system, 2, k, k + 1) - slice_axis(identity, 1, k, k + 1);
    system = system - factors * row / slice_axis(row, 2, k, k + 1);
  }
  const array solution = pick(system, 2, classes);
  return solution / mx::sum(solution, 1, /*keepdims=*/true);
}

// One classifier for each pair of classes, which vote. Without support vectors there is one for each class.
class SvmClassifier {
 public:
  explicit SvmClassifier(const Node& node)
      : kernel_(svm_kernel(node)),
        transform_(post_transform(node)),
        labels_(node.integers("classlabels_ints")),
        classes_(static_cast<int>(labels_.size())),
        weights_(node.numbers("coefficients")),
        rho_(node.numbers("rho")),
        slopes_(node.numbers("prob_a")),
        offsets_(node.numbers("prob_b")) {
    const Shape counts = to_shape(node.integers("vectors_per_class"));
    if (classes_ < 2 || rho_.empty()) reject("it needs two classes and rho");
    if (counts.empty()) return;
    std::vector<int64_t> starts{0};
    for (const int count : counts) starts.push_back(starts.back() + count);
    const int64_t vectors = starts.back();
    if (counts.size() != labels_.size() || std::ssize(weights_) != (classes_ - 1) * vectors ||
        std::ssize(rho_) != classes_ * (classes_ - 1LL) / 2) {
      reject("vectors_per_class, coefficients and rho do not fit the classes");
    }
    const std::vector<float> given = std::exchange(weights_, std::vector<float>(rho_.size() * vectors));
    for (int i = 0; i < classes_; ++i) {
      for (int j = i + 1; j < classes_; ++j) {
        float* row = weights_.data() + firsts_.size() * vectors;
        std::copy_n(given.data() + (j - 1) * vectors + starts[i], counts[i], row + starts[i]);
        std::copy_n(given.data() + i * vectors + starts[j], counts[j], row + starts[j]);
        firsts_.push_back(i);
        seconds_.push_back(j);
      }
    }
  }

  Arrays operator()(const Inputs& in) const {
    const array x = kernel_(in[0]);
    array scores = fused::product(x, mx::transpose(matrix(weights_, x.shape(1))));
    scores = scores + per_feature(rho_, scores, mx::float32);
    if (firsts_.empty()) return {best_label(scores), transform_(scores)};

    const auto marks = [&](const array& chosen) { return singles(mx::expand_dims(chosen, 1) == positions(classes_)); };
    const array first = marks(constant(firsts_));
    const array second = marks(constant(seconds_));
    const array one = scalar_like(1, x);
    const array won = singles(scores > scalar_like(0, x));
    const array label = best_label(fused::product(won, first) + fused::product(one - won, second));
    if (slopes_.empty()) return {label, transform_(classes_ == 2 ? mx::concatenate({-scores, scores}, 1) : scores)};

    const array odds = scores * per_feature(slopes_, scores, mx::float32) + per_feature(offsets_, scores, mx::float32);
    const array chances = mx::clip(mx::sigmoid(-odds), scalar_like(1e-7, x), scalar_like(1 - 1e-7, x));
    const auto placed = [](const array& values, const array& rows, const array& columns) {
      return fused::product(mx::expand_dims(values, 1) * mx::transpose(rows), columns);
    };
    const array wins = placed(chances, first, second) + placed(one - chances, second, first);
    return {label, transform_(coupled(wins, marks(positions(classes_))))};
  }

 private:
  array best_label(const array& scores) const {
    const array best = fused::top_positions(with_shape(scores, {scores.shape(0), classes_}, "the scores"), 1, true);
    return mx::take(constant(labels_), mx::squeeze(best, 1));
  }

  std::function<array(const array&)> kernel_, transform_;
  std::vector<int64_t> labels_, firsts_, seconds_;
  int classes_;
  std::vector<float> weights_, rho_, slopes_, offsets_;
};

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
    const array values = mx::concatenate({mx::reshape(listed(node, "default", dtype), {1}),
                                          with_shape(listed(node, "values", dtype), keys.shape(), "the values")});
    const array x = mx::expand_dims(in[0], -1);
    const array numbers = mx::astype(positions(keys.shape(0)), mx::int32) + scalar(1, mx::int32);
    return mx::take(
        values, mx::max(mx::where(x == keys || (mx::isnan(x) && mx::isnan(keys)), numbers, scalar(0, mx::int32)), -1));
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
    return [model = linear_model(node), transform = post_transform(node)](const Inputs& in) {
      return transform(model(in[0]));
    };
  });
  ml("LinearClassifier").build(linear_classifier);
  ml("SVMClassifier").build([](const Node& node) { return SvmClassifier(node); });
  ml("SVMRegressor").build(svm_regressor);
  ml("LabelEncoder").opsets(2, 4).build(label_encoder);
  ml("OneHotEncoder").build(one_hot_encoder);
  ml("Imputer").build(imputer);
  ml("Normalizer").build(normalizer);
  ml("FeatureVectorizer").build(feature_vectorizer);
}

}  // namespace ortmlx::ops
