
#include <map>

#include "fused/attention.h"
#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/quantized.h"
#include "fused/statistics.h"
#include "fused/window.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

bool is_heavy(const array& node) {
  if (is(node, fused::Product::kName)) return !is(operand(node, 1), fused::Dequantize::kName);
  return is(node, fused::Conv::kName) || is(node, fused::Attention::kName);
}

// Operations whose results are no larger than a sum of their operands, or that have a kernel with wide sums.
bool is_light(const array& node) {
  return is_view(node) || is(node, "Add") || is(node, "Concatenate") || is(node, fused::Norm::kName) ||
         is(node, fused::Pool::kName) || is(node, fused::Activate::kName);
}

array as_half(const array& node, Arrays inputs) {
  return {node.shape(), mx::float16, node.primitive_ptr(), std::move(inputs)};
}

class Halver {
 public:
  Match rewrite(const array& node) {
    if (node.dtype() != mx::float32 || !(is_heavy(node) || (is_light(node) && follows_halves(node))))
      return std::nullopt;
    Arrays inputs;
    for (const array& input : node.inputs()) {
      inputs.push_back(halved(input, is(node, fused::Attention::kName) && inputs.size() == 3));
    }
    array wide = mx::astype(as_half(node, std::move(inputs)), mx::float32);
    results_.insert(wide.id());
    return wide;
  }

 private:
  bool follows_halves(const array& node) const {
    const auto is_result = [&](const array& input) { return results_.contains(input.id()); };
    const auto is_weight = [&](const array& input) { return !is(node, "Add") && viewed_weight(input); };
    return std::ranges::any_of(node.inputs(), is_result) &&
           std::ranges::all_of(node.inputs(), [&](const array& input) { return is_result(input) || is_weight(input); });
  }

  // Converts below any views, so that a broadcast stays one. The finite values of a mask stay finite.
  array halved(const array& node, bool is_mask) {
    if (results_.contains(node.id())) return operand(node, 0);
    if (is_view(node)) return as_half(node, {halved(operand(node, 0), is_mask)});
    if (const auto found = converted_.find({node.id(), is_mask}); found != converted_.end()) return found->second;
    const array least = scalar_like(mx::finfo(mx::float16).min, node);
    const array bounded = is_mask ? mx::where(node == lowest(node.dtype()), node, mx::maximum(node, least)) : node;
    return converted_.emplace(std::pair(node.id(), is_mask), mx::astype(bounded, mx::float16)).first->second;
  }

  NodeSet results_;
  std::map<std::pair<uintptr_t, bool>, array> converted_;
};

}  // namespace

bool halve_precision(Tape& tape) {
  Halver halver;
  return tape.rewrite([&](const array& node) { return halver.rewrite(node); });
}

}  // namespace ortmlx::passes
