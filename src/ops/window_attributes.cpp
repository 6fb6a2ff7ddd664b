#include "ops/window_attributes.h"

namespace ortmlx::ops {
namespace {

Shape read(const Node& node, const char* name, int64_t least) {
  const auto values = node.integers(name);
  if (std::ranges::any_of(values, [&](int64_t value) { return value < least || value > INT32_MAX; })) {
    reject("attribute '", name, "' is ", bracketed(values), ", but its entries must be in [", least, ", 2^31)");
  }
  return {values.begin(), values.end()};
}

Shape or_default(const Shape& values, size_t count, int fallback, const char* name) {
  if (values.empty()) return Shape(count, fallback);
  if (values.size() != count) reject("attribute '", name, "' is ", bracketed(values), " but needs ", count, " entries");
  return values;
}

}  // namespace

Shape kernel_of(const array& weights) {
  if (weights.ndim() < 3) reject("the weights must have rank 3 or more");
  return {weights.shape().begin() + 2, weights.shape().end()};
}

WindowAttributes::WindowAttributes(const Node& node)
    : auto_pad_(node.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""})),
      ceil_mode_(node.flag("ceil_mode")),
      kernel_(read(node, "kernel_shape", 1)),
      strides_(read(node, "strides", 1)),
      dilations_(read(node, "dilations", 1)),
      pads_(read(node, "pads", 0)) {}

fused::Window WindowAttributes::given(const array& x, const Shape& kernel) const {
  const size_t rank = kernel.size();
  if (rank == 0 || x.ndim() != rank + 2) reject("the input's rank does not fit a kernel of ", bracketed(kernel));
  if (element_count(kernel) == 0 || (!kernel_.empty() && kernel_ != kernel)) {
    reject("the weights' kernel ", bracketed(kernel), " is empty or differs from kernel_shape");
  }
  const Shape pads = or_default(auto_pad_ == "VALID" ? Shape{} : pads_, 2 * rank, 0, "pads");
  return {.kernel = kernel,
          .strides = or_default(strides_, rank, 1, "strides"),
          .dilations = or_default(dilations_, rank, 1, "dilations"),
          .pads_before = {pads.begin(), pads.begin() + rank},
          .pads_after = {pads.begin() + rank, pads.end()},
          .output = {}};
}

fused::Window WindowAttributes::for_convolution(const array& x, const array& weights, int groups) const {
  fused::Window window = over(x, kernel_of(weights));
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t padded = int64_t{window.pads_before[axis]} + x.shape(axis + 2) + window.pads_after[axis];
    if (padded < window.span(axis) && x.shape(axis + 2) > 0) {
      reject("a window of ", window.span(axis), " elements does not fit a padded axis of ", padded);
    }
  }
  if (x.shape(1) != int64_t{weights.shape(1)} * groups || weights.shape(0) % groups != 0) {
    reject("the channels of input and weights do not match in ", groups, " group(s)");
  }
  return window;
}

int64_t WindowAttributes::leading_share(int64_t total) const {
  const int64_t half = total >> 1;
  return auto_pad_ == "SAME_UPPER" ? half : total - half;
}

fused::Window WindowAttributes::over(const array& x, const Shape& kernel) const {
  fused::Window window = given(x, kernel);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t size = x.shape(axis + 2);
    const int64_t stride = window.strides[axis];
    int64_t before = window.pads_before[axis];
    int64_t after = window.pads_after[axis];
    if (keeps_size()) {
      const int64_t total = std::max<int64_t>((ceil_div(size, stride) - 1) * stride + window.span(axis) - size, 0);
      before = leading_share(total);
      after = total - before;
    }
    const int64_t padded = before + size + after;
    const int64_t room = padded - window.span(axis) + (ceil_mode_ ? stride - 1 : 0);
    if (padded > INT32_MAX) reject("a padded axis of ", padded, " elements is too long");
    // ONNX Runtime divides toward zero, so a window may overhang a short axis by less than its stride.
    int64_t count = size == 0 && room < 0 ? 0 : std::max<int64_t>(room / stride + 1, 0);
    if (ceil_mode_ && count > 0 && (count - 1) * stride >= size + before) --count;
    window.pads_before[axis] = static_cast<int>(before);
    window.pads_after[axis] = static_cast<int>(after);
    window.output.push_back(static_cast<int>(count));
  }
  return window;
}

}  // namespace ortmlx::ops
