// Support vector machines.
#include "fused/product.h"
#include "fused/ranking.h"
#include "ops/features.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

// The kernel between each example and each support vector, or the examples themselves if there are none.
std::function<array(const array&)> svm_kernel(const Node& node) {
  std::vector<float> parameters = node.numbers("kernel_params");
  parameters.resize(3);
  return [parameters, kernel = node.choice("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"}),
          vectors = node.numbers("support_vectors")](const array& input) {
    const array x = examples(input);
    const auto c = [&](double value) { return scalar_like(value, x); };
    if (vectors.empty()) return x;
    if (kernel == "RBF") {
      // In float32, the distance between large features would be lost to cancellation.
      const auto wide = [](const array& rows) { return mx::astype(rows, mx::float64); };
      return mx::exp(c(-parameters[0]) * singles(fused::squared_distances(wide(x), wide(matrix(vectors, x.shape(1))))));
    }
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

}  // namespace

void declare_support_vectors(Registry& op) {
  op("SVMClassifier", kMl).opsets(1, 1).build([](const Node& node) { return SvmClassifier(node); });
  op("SVMRegressor", kMl).opsets(1, 1).build(svm_regressor);
}

}  // namespace ortmlx::ops
