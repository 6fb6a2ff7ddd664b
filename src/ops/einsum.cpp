// Einsum as a chain of batched matrix products.
#include "fused/product.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// A letter for each axis. The axes under an ellipsis are -1, -2, ... from the right.
using Labels = std::vector<int>;

bool has(const Labels& labels, int label) { return std::ranges::contains(labels, label); }

Labels parse(std::string_view term, int rank) {
  const size_t ellipsis = term.find("...");
  const int hidden = ellipsis == std::string_view::npos ? 0 : rank + 3 - static_cast<int>(term.size());
  Labels labels;
  for (size_t i = 0; i < term.size(); ++i) {
    if (i == ellipsis) {
      for (int label = -hidden; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else if (std::isalpha(static_cast<unsigned char>(term[i])) != 0) {
      labels.push_back(term[i]);
    } else {
      reject("'", term, "' is not a valid term");
    }
  }
  if (std::ssize(labels) != rank) reject("term '", term, "' does not fit rank ", rank);
  return labels;
}

struct Term {
  array value;
  Labels labels;

  int axis_of(int label) const { return static_cast<int>(std::ranges::find(labels, label) - labels.begin()); }
  int size_of(int label) const { return value.shape(axis_of(label)); }

  void take_diagonals() {
    for (int axis = 0; axis < std::ssize(labels); ++axis) {
      const int label = labels[axis];
      const int first = axis_of(label);
      if (first == axis) continue;
      if (value.shape(first) != value.shape(axis)) reject("a repeated label has different sizes");
      value = mx::diagonal(value, 0, first, axis);
      labels.erase(labels.begin() + axis);
      labels.erase(labels.begin() + first);
      labels.push_back(label);
      axis = 0;
    }
  }

  template <class Test>
  void sum_over(Test is_summed) {
    Axes axes;
    for (const int label : labels) {
      if (is_summed(label)) axes.push_back(axis_of(label));
    }
    if (!axes.empty()) value = mx::astype(mx::sum(widened(value), axes), value.dtype());
    std::erase_if(labels, is_summed);
  }

  // With an axis for each group of labels.
  array grouped(const std::vector<Labels>& groups) const {
    Axes order;
    Shape shape;
    for (const Labels& group : groups) {
      Shape sizes;
      for (const int label : group) sizes.push_back(value.shape(order.emplace_back(axis_of(label))));
      shape.push_back(to_size(element_count(sizes)));
    }
    return mx::reshape(mx::transpose(value, order), shape);
  }
};

Term contract(Term a, Term b, const Labels& needed) {
  // An axis of size 1 broadcasts against the other term's, which is the same as not having it.
  for (const auto& [own, other] : {std::tie(a, b), std::tie(b, a)}) {
    const Term before = own;
    own.sum_over([&, &rest = other](int label) {
      return has(rest.labels, label) ? before.size_of(label) == 1 : !has(needed, label);
    });
  }
  std::vector<Labels> left;
  Labels rows;
  Labels depth;
  Labels columns;
  Term result{a.value, {}};
  for (const int label : a.labels) {
    if (has(b.labels, label) && a.size_of(label) != b.size_of(label))
      reject("a label has the sizes ", a.size_of(label), " and ", b.size_of(label));
    (!has(b.labels, label) ? rows : (has(needed, label) ? result.labels : depth)).push_back(label);
  }
  std::ranges::copy_if(b.labels, std::back_inserter(columns), [&](int label) { return !has(a.labels, label); });
  for (const int label : result.labels) left.push_back({label});
  std::vector<Labels> right = left;
  left.insert(left.end(), {rows, depth});
  right.insert(right.end(), {depth, columns});
  for (const Labels& group : {rows, columns}) result.labels.insert(result.labels.end(), group.begin(), group.end());
  Shape shape;
  for (const int label : result.labels) shape.push_back((has(a.labels, label) ? a : b).size_of(label));
  result.value = mx::reshape(
      depth.empty() ? a.grouped(left) * b.grouped(right) : fused::product(a.grouped(left), b.grouped(right)), shape);
  return result;
}

Labels output_labels(const std::string& equation, const std::vector<Term>& terms) {
  std::map<int, int> counts;
  for (const Term& term : terms) {
    for (const int label : term.labels) ++counts[label];
  }
  Labels output;
  const size_t arrow = equation.find("->");
  if (arrow == std::string::npos) {
    for (const auto& [label, count] : counts) {
      if (label < 0 || count == 1) output.push_back(label);
    }
    return output;
  }
  const std::string term = equation.substr(arrow + 2);
  const int hidden = counts.empty() ? 0 : std::max(-counts.begin()->first, 0);
  output = parse(term, static_cast<int>(term.size()) + (term.contains("...") ? hidden - 3 : 0));
  for (const int label : output) {
    if (counts.erase(label) == 0) reject("the output repeats a label, or has one that no input has");
  }
  return output;
}

array evaluate(const std::string& equation, const Arrays& operands) {
  std::istringstream list(equation.substr(0, equation.find("->")) + ",");
  std::vector<Term> terms;
  for (std::string term; std::getline(list, term, ',');) {
    if (terms.size() == operands.size()) reject("'", equation, "' has more terms than there are inputs");
    terms.push_back({operands[terms.size()], parse(term, rank_of(operands[terms.size()]))});
  }
  if (terms.size() != operands.size()) reject("'", equation, "' has fewer terms than there are inputs");
  const Labels output = output_labels(equation, terms);
  for (Term& term : terms) term.take_diagonals();

  Term result = terms[0];
  for (size_t next = 1; next < terms.size(); ++next) {
    Labels needed = output;
    for (size_t i = next + 1; i < terms.size(); ++i)
      needed.insert(needed.end(), terms[i].labels.begin(), terms[i].labels.end());
    result = contract(result, terms[next], needed);
  }
  result.sum_over([&](int label) { return !has(output, label); });
  std::vector<Labels> axes;
  for (const int label : output) axes.push_back({label});
  return result.grouped(axes);
}

}  // namespace

void declare_einsum(Registry& op) {
  op("Einsum").build([](const Node& node) {
    auto equation = node.get<std::string>("equation");
    std::erase(equation, ' ');
    return [equation](const Inputs& in) { return evaluate(equation, in.all()); };
  });
}

}  // namespace ortmlx::ops
