// MatMul and Gemm.
#include <cmath>

#include "fused/product.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

struct Gemm {
  float alpha, beta;
  bool transpose_a, transpose_b;

  array operator()(const Inputs& in) const {
    if (in[0].ndim() != 2 || in[1].ndim() != 2) reject("A and B must be matrices");
    const array a = transpose_a ? mx::transpose(in[0]) : in[0];
    const array b = transpose_b ? mx::transpose(in[1]) : in[1];
    const Shape shape{a.shape(0), b.shape(1)};
    if (in.has(2) && mx::broadcast_shapes(in[2].shape(), shape) != shape) {
      reject("C does not broadcast to ", bracketed(shape));
    }
    const Value c = beta == 0 ? std::nullopt : in.optional(2);
    return is_float(type_of(a)) ? of_floats(a, b, c) : of_integers(a, b, c);
  }

  array of_floats(const array& a, const array& b, const Value& c) const {
    array y = fused::product(a, b, alpha);
    if (!c) return y;
    return y + (beta == 1 ? *c : mx::astype(widened(*c) * scalar_like(beta, widened(*c)), c->dtype()));
  }

  // Whole coefficients keep the result exact; others can only be applied in floating point.
  array of_integers(const array& a, const array& b, const Value& c) const {
    const auto is_whole = [](float x) { return std::trunc(x) == x && std::abs(x) < 0x1p62F; };
    const bool exact = is_whole(alpha) && is_whole(beta);
    const auto times = [&](const array& x, float factor) {
      if (!exact) return mx::astype(x, mx::float64) * scalar(factor, mx::float64);
      return factor == 1 ? x : x * scalar_like(static_cast<int64_t>(factor), x);
    };
    const array y = times(fused::product(a, b), alpha);
    return mx::astype(c ? y + times(*c, beta) : y, a.dtype());
  }
};

}  // namespace

void declare_products(Registry& op) {
  op("MatMul").lower([](const Inputs& in) { return fused::product(in[0], in[1]); });
  op("Gemm").opsets(7).build([](const Node& node) {
    return Gemm{node.number("alpha", 1), node.number("beta", 1), node.flag("transA"), node.flag("transB")};
  });
}

}  // namespace ortmlx::ops
