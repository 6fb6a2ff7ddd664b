// Classification losses.
#include "fused/check.h"
#include "fused/statistics.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

Build likelihood_loss(bool takes_scores) {
  return [takes_scores](const Node& node) {
    return [takes_scores, reduction = node.choice("reduction", {"mean", "sum", "none"}),
            ignored = node.find<int64_t>("ignore_index")](const Inputs& in) {
      if (in[0].ndim() < 2) reject("the input must have a class axis");
      const array logarithms = takes_scores ? fused::log_softmax(widened(in[0]), 1) : widened(in[0]);
      const int classes = in[0].shape(1);
      Shape shape = in[0].shape();
      shape.erase(shape.begin() + 1);
      const array given = mx::astype(with_shape(in[1], shape, "the labels"), mx::int64);
      const array counts = ignored ? given != scalar(*ignored, mx::int64) : filled(shape, true, mx::bool_);
      const array labels = fused::checked_indices(mx::where(counts, given, scalar_like(0, given)), classes, in.node());
      const array zero = scalar_like(0, logarithms);
      array weights = filled(shape, 0, zero.dtype());
      array losses = weights;
      if (labels.size() > 0) {
        weights = mx::where(
            counts,
            in.has(2) ? widened(mx::take(with_shape(in[2], {classes}, "the weights"), labels)) : scalar_like(1, zero),
            zero);
        losses = mx::where(
            counts, -mx::squeeze(mx::take_along_axis(logarithms, mx::expand_dims(labels, 1), 1), 1) * weights, zero);
      }
      if (reduction != "none") losses = reduction == "sum" ? mx::sum(losses) : mx::sum(losses) / mx::sum(weights);
      return Arrays{mx::astype(losses, in[0].dtype()), mx::astype(logarithms, in[0].dtype())};
    };
  };
}

}  // namespace

void declare_losses(Registry& op) {
  op("NegativeLogLikelihoodLoss").build(likelihood_loss(/*takes_scores=*/false));
  op("SoftmaxCrossEntropyLoss").build(likelihood_loss(/*takes_scores=*/true));
}

}  // namespace ortmlx::ops
