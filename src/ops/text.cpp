// Operators on tokens.
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

using Integers = std::vector<int64_t>;

// Counts the n-grams of a pool in each row of tokens.
class TfIdf {
 public:
  explicit TfIdf(const Node& node)
      : mode_(node.choice("mode", {"TF", "IDF", "TFIDF"})),
        shortest_(node.count("min_gram_length")),
        longest_(node.count("max_gram_length")),
        skips_(node.get<int64_t>("max_skip_count")),
        columns_(node.integers("ngram_indexes")),
        weights_(node.numbers("weights")) {
    const Integers pool = node.integers("pool_int64s");
    Integers starts = node.integers("ngram_counts");
    starts.push_back(std::ssize(pool));
    if (!std::ranges::is_sorted(starts) || starts[0] < 0) reject("attribute 'ngram_counts' does not fit the pool");
    size_t number = 0;
    for (int64_t length = 1; length < std::ssize(starts); ++length) {
      for (int64_t at = starts[length - 1]; at + length <= starts[length]; at += length) {
        grams_.emplace(Integers(&pool[at], &pool[at] + length), number++);
      }
    }
    if (columns_.empty() || number > columns_.size() || std::ranges::min(columns_) < 0 ||
        (!weights_.empty() && weights_.size() != columns_.size())) {
      reject("attributes 'ngram_indexes' and 'weights' do not fit the pool");
    }
  }

  HostValues operator()(const HostCall& in) const {
    if (in[0].rank() != 1 && in[0].rank() != 2) reject("the input must have rank 1 or 2");
    const Integers tokens = in[0].as<int64_t>();
    const int64_t length = in[0].shape.back();
    Shape shape = in[0].shape;
    shape.back() = to_size(std::ranges::max(columns_) + 1);
    std::vector<float> scores(element_count(shape));
    Integers gram;
    for (int64_t start = 0; start < std::ssize(tokens); ++start) {
      const int64_t row = start / length;
      for (int64_t step = 1; step - 1 <= std::min(skips_, length); ++step) {
        gram.clear();
        for (int64_t at = start; at < (row + 1) * length && std::ssize(gram) < longest_; at += step) {
          gram.push_back(tokens[at]);
          const auto found = grams_.find(gram);
          // A single token is the same gram whatever the skip.
          if (std::ssize(gram) < shortest_ || (gram.size() == 1 && step > 1) || found == grams_.end()) continue;
          const float weight = mode_ == "TF" || weights_.empty() ? 1 : weights_[found->second];
          float& score = scores[row * shape.back() + columns_[found->second]];
          score = mode_ == "IDF" ? weight : score + weight;
        }
      }
    }
    return {HostTensor::of(Type::f32, shape, scores)};
  }

 private:
  std::string mode_;
  int64_t shortest_, longest_, skips_;
  Integers columns_;
  std::vector<float> weights_;
  std::map<Integers, size_t> grams_;
};

}  // namespace

void declare_text(Registry& op) {
  op("TfIdfVectorizer").on_host([](const Node& node) { return TfIdf(node); });
}

}  // namespace ortmlx::ops
