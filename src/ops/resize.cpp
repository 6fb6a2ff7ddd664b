// Resize and Upsample, one axis at a time. Which elements to blend, and by how much, is settled while planning.
#include <cmath>
#include <ranges>

#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

struct Axis {
  int axis = 0;
  int from = 0, to = 0;
  double scale = 1;
  double crop_start = 0, crop_end = 1;
};

class Resize {
 public:
  explicit Resize(const Node& node)
      : is_early_(node.opset < 11),
        mode_(node.choice("mode", {"nearest", "linear", "cubic"})),
        transform_(is_early_ ? "asymmetric"
                             : node.choice("coordinate_transformation_mode",
                                           {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                            "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
        rounding_(node.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        policy_(node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"})),
        antialias_(node.flag("antialias")),
        excludes_outside_(node.flag("exclude_outside")),
        cubic_(node.number("cubic_coeff_a", -0.75F)),
        outside_(node.number("extrapolation_value", 0)),
        axes_(node.integers("axes")),
        scales_(node.numbers("scales")) {}

  array operator()(const Inputs& in) const {
    const array& x = in[0];
    std::vector<Axis> axes = read_axes(in);
    Shape shape = x.shape();
    for (const Axis& axis : axes) shape[axis.axis] = axis.to;
    if (element_count(shape) == 0) return filled(shape, 0, x.dtype());
    if (x.size() == 0) reject("an empty tensor cannot grow");
    const bool rounds = mode_ != "nearest" && !is_float(type_of(x));
    array y =
        mode_ == "nearest" ? x : (rounds ? mx::astype(x, x.itemsize() < 4 ? mx::float32 : mx::float64) : widened(x));
    // Axes that shrink go first. Of the others, the inner ones are the costlier to gather.
    std::ranges::reverse(axes);
    std::ranges::stable_partition(axes, [](const Axis& axis) { return axis.to < axis.from; });
    for (const Axis& axis : axes) y = along(y, axis);
    for (const Axis& axis : axes) y = extrapolated(y, axis);
    if (rounds)
      y = mx::clip(mx::round(y), mx::astype(lowest(x.dtype()), y.dtype()), mx::astype(highest(x.dtype()), y.dtype()));
    return mx::astype(y, x.dtype());
  }

 private:
  std::vector<Axis> read_axes(const Inputs& in) const {
    const auto numbers = [&](size_t index) { return in.has(index) ? in.numbers(index) : std::vector<double>{}; };
    const Axes listed = axes_.empty() ? axis_range(0, rank_of(in[0])) : to_axes(axes_, rank_of(in[0]));
    const auto scales =
        scales_.empty() ? numbers(is_early_ ? 1 : 2) : std::vector<double>(scales_.begin(), scales_.end());
    const auto sizes = in.integers_or(3, {});
    const auto crop = crops() ? numbers(1) : std::vector<double>{};
    if (scales.size() + sizes.size() != listed.size() || (!scales.empty() && !sizes.empty()) ||
        (crops() && crop.size() != 2 * listed.size())) {
      reject("either scales or sizes must have one entry for each axis, and roi two");
    }
    std::vector<Axis> axes;
    for (size_t i = 0; i < listed.size(); ++i) {
      const int from = in[0].shape(listed[i]);
      Axis& axis = axes.emplace_back(listed[i], from);
      if (crops()) std::tie(axis.crop_start, axis.crop_end) = std::pair(crop[i], crop[i + listed.size()]);
      axis.scale = sizes.empty() ? scales[i] : static_cast<double>(sizes[i]) / std::max(from, 1);
      if (sizes.empty() && !(axis.scale > 0 && axis.scale * from <= INT32_MAX))
        reject("scale ", axis.scale, " is out of range");
      axis.to = sizes.empty() ? static_cast<int>(static_cast<float>(axis.scale * from)) : to_size(sizes[i]);
    }
    if (!sizes.empty() && policy_ != "stretch") {
      const auto [least, greatest] = std::ranges::minmax(axes, {}, &Axis::scale);
      for (Axis& axis : axes) {
        axis.scale = policy_ == "not_larger" ? least.scale : greatest.scale;
        axis.to = to_size(std::llround(axis.scale * axis.from));
      }
    }
    std::erase_if(axes,
                  [](const Axis& a) { return a.from == a.to && a.scale == 1 && a.crop_start == 0 && a.crop_end == 1; });
    return axes;
  }

  bool crops() const { return transform_ == "tf_crop_and_resize"; }

  // Where output element `i` lies in the input.
  double source(const Axis& a, double i) const {
    const double last = a.from - 1;
    if (transform_ == "asymmetric") return i / a.scale;
    if (transform_ == "tf_half_pixel_for_nn") return (i + 0.5) / a.scale;
    if (transform_ == "align_corners") return a.to == 1 ? 0 : i * last / (a.to - 1);
    if (crops()) return a.crop_start * last + (a.crop_end - a.crop_start) * last * (a.to == 1 ? 0.5 : i / (a.to - 1));
    if (transform_ == "pytorch_half_pixel" && a.to == 1) return 0;
    const double shift = transform_ == "half_pixel_symmetric" ? (a.from - a.to / a.scale) / 2 : 0;
    return shift + (i + 0.5) / a.scale - 0.5;
  }

  double nearest(const Axis& a, double point) const {
    // Rounding errors must not decide a tie.
    const double x = static_cast<float>(point) == std::round(2 * point) / 2 ? std::round(2 * point) / 2 : point;
    if (is_early_) return a.scale < 1 ? std::ceil(x) : std::floor(x);
    if (rounding_ == "round_prefer_floor") return std::ceil(x - 0.5);
    if (rounding_ == "round_prefer_ceil") return std::floor(x + 0.5);
    return rounding_ == "floor" ? std::floor(x) : std::ceil(x);
  }

  double weight(double distance) const {
    const double d = std::abs(distance);
    if (mode_ == "linear") return std::max(1 - d, 0.0);
    if (d <= 1) return ((cubic_ + 2) * d - (cubic_ + 3)) * d * d + 1;
    return d < 2 ? cubic_ * (((d - 5) * d + 8) * d - 4) : 0;
  }

  static int64_t clamped(double at, const Axis& a) {
    return at > 0 ? static_cast<int64_t>(std::min(at, a.from - 1.0)) : 0;
  }

  array along(const array& x, const Axis& a) const {
    if (mode_ == "nearest") {
      std::vector<int64_t> sources(a.to);
      for (int i = 0; i < a.to; ++i) sources[i] = clamped(nearest(a, source(a, i)), a);
      const int copies = a.to / a.from;
      bool repeats = copies * a.from == a.to;
      for (int i = 0; repeats && i < a.to; ++i) repeats = sources[i] == i / copies;
      return repeats ? mx::repeat(x, copies, a.axis) : mx::take(x, constant(sources), a.axis);
    }
    const double sharpness = antialias_ ? std::min(a.scale, 1.0) : 1;
    const int reach = to_size(static_cast<int64_t>(std::ceil((mode_ == "linear" ? 1 : 2) / sharpness)));
    std::vector<std::vector<int64_t>> sources(2 * int64_t{reach}, std::vector<int64_t>(a.to));
    std::vector<std::vector<double>> weights(sources.size(), std::vector<double>(a.to));
    for (int i = 0; i < a.to; ++i) {
      const double point = source(a, i);
      double total = 0;
      for (size_t tap = 0; tap < sources.size(); ++tap) {
        const double at = std::floor(point) - reach + 1 + static_cast<double>(tap);
        sources[tap][i] = clamped(at, a);
        total += weights[tap][i] = excludes_outside_ && (at < 0 || at >= a.from) ? 0 : weight((at - point) * sharpness);
      }
      for (std::vector<double>& tap : weights) tap[i] /= total == 0 ? 1 : total;
    }
    if (sources.size() > 8) {
      const Shape shape{to_size(std::ssize(sources)), a.to};
      const array all =
          mx::reshape(table(weights | std::views::join | std::ranges::to<std::vector>(), x.dtype()), shape);
      const array values =
          mx::take(x, constant(sources | std::views::join | std::ranges::to<std::vector>(), shape), a.axis);
      return mx::sum(values * mx::expand_dims(all, axis_range(2, rank_of(x) - a.axis + 1)), a.axis);
    }
    const auto term = [&](size_t tap) {
      return mx::take(x, constant(sources[tap]), a.axis) * spread(table(weights[tap], x.dtype()), x, a);
    };
    array sum = term(0);
    for (size_t tap = 1; tap < sources.size(); ++tap) sum = sum + term(tap);
    return sum;
  }

  array extrapolated(const array& x, const Axis& a) const {
    if (!crops()) return x;
    std::vector<int> is_outside(a.to);
    for (int i = 0; i < a.to; ++i) is_outside[i] = source(a, i) < 0 || source(a, i) > a.from - 1 ? 1 : 0;
    return mx::where(spread(table(is_outside, mx::bool_), x, a), scalar_like(outside_, x), x);
  }

  static array spread(const array& vector, const array& x, const Axis& a) {
    return mx::expand_dims(vector, axis_range(1, rank_of(x) - a.axis));
  }

  bool is_early_;
  std::string mode_, transform_, rounding_, policy_;
  bool antialias_, excludes_outside_;
  double cubic_, outside_;
  std::vector<int64_t> axes_;
  std::vector<float> scales_;
};

}  // namespace

void declare_resize(Registry& op) {
  const auto build = [](const Node& node) { return Resize(node); };
  op("Resize").host_inputs({1, 2, 3}).build(build);
  op("Upsample").opsets(7).host_inputs({1}).build(build);
}

}  // namespace ortmlx::ops
