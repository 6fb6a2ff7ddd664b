// Operators on boxes. The work for a box depends on its size or on the boxes before it, so most run on the host.
#include <cmath>

#include "fused/check.h"
#include "ops/registry.h"
#include "ops/sampling.h"

namespace ortmlx::ops {
namespace {

struct Box {
  float top, left, bottom, right;

  Box(const float* v, bool is_centered)
      : top(is_centered ? v[1] - v[3] / 2 : std::min(v[0], v[2])),
        left(is_centered ? v[0] - v[2] / 2 : std::min(v[1], v[3])),
        bottom(is_centered ? v[1] + v[3] / 2 : std::max(v[0], v[2])),
        right(is_centered ? v[0] + v[2] / 2 : std::max(v[1], v[3])) {}

  float area() const { return (bottom - top) * (right - left); }

  bool overlaps(const Box& other, float threshold) const {
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    const float width = std::min(right, other.right) - std::max(left, other.left);
    return height > 0 && width > 0 && height * width / (area() + other.area() - height * width) > threshold;
  }
};

HostStep non_max_suppression(const Node& node) {
  return [is_centered = node.flag("center_point_box")](const HostCall& in) -> HostValues {
    const Shape& sizes = in[1].shape;
    if (sizes.size() != 3 || in[0].shape != Shape{sizes[0], sizes[2], 4}) {
      reject("boxes ", bracketed(in[0].shape), " do not fit scores ", bracketed(sizes));
    }
    const auto most = in.only_or<int64_t>(2, 0);
    const float overlap = in.only_or(3, 0.0F);
    const float lowest_score = in.only_or(4, -INFINITY);
    std::vector<int64_t> selected;
    for (int64_t list = 0; list < int64_t{sizes[0]} * sizes[1]; ++list) {
      const int64_t batch = list / sizes[1];
      const float* scores = in[1].data<float>() + list * sizes[2];
      std::vector<std::pair<float, int64_t>> heap;  // Negated positions put the earlier of equals first.
      for (int64_t i = 0; i < sizes[2]; ++i) {
        if (in.has(4) ? scores[i] > lowest_score : !std::isnan(scores[i])) heap.emplace_back(scores[i], -i);
      }
      std::vector<Box> kept;
      for (std::ranges::make_heap(heap); !heap.empty() && std::ssize(kept) < most; heap.pop_back()) {
        std::ranges::pop_heap(heap);
        const int64_t i = -heap.back().second;
        const Box box(in[0].data<float>() + (batch * sizes[2] + i) * 4, is_centered);
        if (std::ranges::any_of(kept, [&](const Box& other) { return box.overlaps(other, overlap); })) continue;
        kept.push_back(box);
        selected.insert(selected.end(), {batch, list % sizes[1], i});
      }
    }
    return {HostTensor::of(Type::i64, {to_size(std::ssize(selected) / 3), 3}, selected)};
  };
}

// Calls pool(box, plane, results) for each box and channel, with planes of float, or of double for float64.
template <class Pool>
HostTensor pool_boxes(const HostCall& in, const std::vector<int64_t>& images, int height, int width, Pool pool) {
  const HostTensor& x = in[0];
  if (x.rank() != 4 || x.shape[2] == 0 || x.shape[3] == 0) reject("the input must be images of rank 4");
  for (const int64_t image : images) {
    if (image < 0 || image >= x.shape[0]) reject("batch index ", image, " is out of range for ", x.shape[0], " images");
  }
  const Shape shape{to_size(std::ssize(images)), x.shape[1], height, width};
  const auto run = [&]<class T>(T, Type type) {
    const HostTensor data = x.type == type ? x : HostTensor::of(type, x.shape, x.as<T>());
    const HostTensor result = HostTensor::allocate(type, shape);
    in.threads.for_each(images.size(), [&](size_t box) {
      for (int64_t channel = 0; channel < shape[1]; ++channel) {
        pool(box, data.data<T>() + (images[box] * shape[1] + channel) * x.shape[2] * x.shape[3],
             result.data<T>() + (box * shape[1] + channel) * height * width);
      }
    });
    return x.type == type ? result : HostTensor::of(x.type, shape, result.as<T>());
  };
  return x.type == Type::f64 ? run(double{}, Type::f64) : run(float{}, Type::f32);
}

class RoiAlign {
 public:
  explicit RoiAlign(const Node& node)
      : takes_max_(node.choice("mode", {"avg", "max"}) == "max"),
        is_half_pixel_(node.opset >= 16 && node.choice("coordinate_transformation_mode",
                                                       {"half_pixel", "output_half_pixel"}) == "half_pixel"),
        height_(node.count("output_height", 1)),
        width_(node.count("output_width", 1)),
        ratio_(node.integer("sampling_ratio", 0)),
        scale_(node.number("spatial_scale", 1)) {}

  // Whether each bin is the same few taps, whatever the size of its box.
  bool is_regular() const { return !takes_max_ && ratio_ > 0 && ratio_ <= 4; }

  array lower(const Inputs& in) const {
    const array& x = with_rank(in[0], 4, "the input");
    const array& images = with_rank(in[2], 1, "batch_indices");
    const array boxes = widened(with_shape(in[1], {images.shape(0), 4}, "rois"));
    if (x.shape(2) == 0 || x.shape(3) == 0 || (x.shape(0) == 0 && images.size() > 0)) reject("the images are empty");
    if (images.size() == 0 || x.size() == 0)
      return filled({images.shape(0), x.shape(1), height_, width_}, 0, x.dtype());
    const array one = fused::checked_nonzero(mx::astype(mx::all(mx::isfinite(boxes), 1), mx::int64),
                                             in.node() + ": a box is not finite");
    const array chosen = fused::checked_positions(images, x.shape(0), in.node()) * one;
    const array bins = blend(mx::moveaxis(x, 1, -1), mx::expand_dims(chosen, {1, 2}),
                             {taps(boxes, 1, height_, x.shape(2)), taps(boxes, 0, width_, x.shape(3))});
    return mx::astype(mx::moveaxis(bins, -1, 1), x.dtype());
  }

  HostValues operator()(const HostCall& in) const {
    const std::vector<int64_t> images = in[2].as<int64_t>();
    if (in[1].shape != Shape{to_size(std::ssize(images)), 4})
      reject("there must be one box of 4 numbers for each batch index");
    if (in[0].rank() != 4) reject("the input must have rank 4");
    const std::vector<double> corners = in[1].as<double>();
    const int line = in[0].shape[3];
    std::vector<Samples> rows;
    std::vector<Samples> columns;
    for (size_t box = 0; box < images.size(); ++box) {
      rows.push_back(samples(corners[4 * box + 1], corners[4 * box + 3], height_, in[0].shape[2]));
      columns.push_back(samples(corners[4 * box], corners[4 * box + 2], width_, line));
    }
    return {pool_boxes(in, images, height_, width_, [&]<class T>(size_t box, const T* plane, T* results) {
      for (const auto& ys : rows[box]) {
        for (const auto& xs : columns[box]) *results++ = pool(plane, line, ys, xs);
      }
    })};
  }

 private:
  // As [taps, boxes, height, width]. `corner` is 0 for the horizontal axis and 1 for the vertical one.
  Taps taps(const array& boxes, int corner, int bins, int size) const {
    const auto c = [&](double value) { return scalar_like(value, boxes); };
    const auto edge = [&](int i) { return mx::expand_dims(pick(boxes, 1, i), {1, 2}) * c(scale_); };
    const auto steps = [&](int64_t count, int trailing) {
      return mx::astype(positions(count, trailing), boxes.dtype());
    };
    const array length = edge(corner + 2) - edge(corner);
    const array ratio = c(static_cast<double>(ratio_));
    const array points = edge(corner) - c(is_half_pixel_ ? 0.5 : 0) +
                         (is_half_pixel_ ? length : mx::maximum(length, c(1))) / c(bins) *
                             (steps(bins, corner) + (steps(ratio_, 3) + c(0.5)) / ratio);
    const Taps each = Sampler{.padding = "border"}.taps_along(points, size);
    const array is_inside = mx::broadcast_to(points >= c(-1) && points <= c(size), each.index.shape());
    return {mx::flatten(each.index, 0, 1), mx::flatten(each.weight / ratio, 0, 1), mx::flatten(is_inside, 0, 1)};
  }

  // The two neighbours of a point along one axis. Both weights are 0 outside the image.
  struct Sample {
    int64_t at[2];
    double weights[2];
  };
  using Samples = std::vector<std::vector<Sample>>;  // For each bin.

  Samples samples(double from, double to, int bins, int size) const {
    constexpr double kMostSamples = 1 << 14;
    const double start = from * scale_ - (is_half_pixel_ ? 0.5 : 0);
    const double bin = (is_half_pixel_ ? (to - from) * scale_ : std::max((to - from) * scale_, 1.0)) / bins;
    const double count = ratio_ > 0 ? static_cast<double>(ratio_) : std::ceil(bin);
    if (!(count <= kMostSamples) || !std::isfinite(start + bin))
      reject("a box from ", from, " to ", to, " is too large");
    Samples all(bins);
    for (int i = 0; i < bins; ++i) {
      for (int j = 0; j < count; ++j) {
        const double point = start + bin * (i + (j + 0.5) / count);
        const double inside = point >= -1 && point <= size ? 1 : 0;
        const double clamped = std::clamp(point, 0.0, std::max(size - 1.0, 0.0));
        const auto low = static_cast<int64_t>(clamped);
        const double fraction = clamped - static_cast<double>(low);
        all[i].push_back({{low, std::min<int64_t>(low + 1, size - 1)}, {inside * (1 - fraction), inside * fraction}});
      }
    }
    return all;
  }

  // ONNX defines the maximum over the weighted neighbours, not over the interpolated values.
  template <class T>
  T pool(const T* plane, int line, const std::vector<Sample>& ys, const std::vector<Sample>& xs) const {
    if (ys.empty() || xs.empty()) return 0;
    double total = takes_max_ ? -INFINITY : 0;
    for (const Sample& y : ys) {
      for (const Sample& x : xs) {
        const auto term = [&](int i, int j) { return y.weights[i] * x.weights[j] * plane[y.at[i] * line + x.at[j]]; };
        total = takes_max_ ? std::max({total, term(0, 0), term(0, 1), term(1, 0), term(1, 1)})
                           : total + (term(0, 0) + term(0, 1) + (term(1, 0) + term(1, 1)));
      }
    }
    return static_cast<T>(takes_max_ ? total : total / static_cast<double>(ys.size() * xs.size()));
  }

  bool takes_max_, is_half_pixel_;
  int height_, width_;
  int64_t ratio_;
  double scale_;
};

HostStep max_roi_pool(const Node& node) {
  const Shape bins = to_shape(node.integers("pooled_shape"));
  if (bins.size() != 2) reject("attribute 'pooled_shape' must have two entries");
  return [bins, scale = node.number("spatial_scale", 1)](const HostCall& in) -> HostValues {
    if (in[1].rank() != 2 || in[1].shape[1] != 5) reject("each box must have 5 numbers");
    const std::vector<float> boxes = in[1].as<float>();
    if (!std::ranges::all_of(boxes, [&](float x) { return std::abs(x) * std::max(std::abs(scale), 1.0F) < 1e9; }))
      reject("a box is too large");
    std::vector<int64_t> images;
    for (size_t i = 0; i < boxes.size(); i += 5) images.push_back(static_cast<int64_t>(boxes[i]));
    const auto span = [&](size_t box, int axis, int bin) {
      const float start = std::round(boxes[5 * box + 2 - axis] * scale);
      const float step =
          std::max(std::round(boxes[5 * box + 4 - axis] * scale) - start + 1, 1.0F) / static_cast<float>(bins[axis]);
      const auto clamped = [&](float at) {
        return std::clamp<int64_t>(static_cast<int64_t>(at + start), 0, in[0].shape[axis + 2]);
      };
      return std::pair(clamped(std::floor(static_cast<float>(bin) * step)),
                       clamped(std::ceil(static_cast<float>(bin + 1) * step)));
    };
    return {pool_boxes(in, images, bins[0], bins[1], [&]<class T>(size_t box, const T* plane, T* results) {
      for (int64_t bin = 0; bin < int64_t{bins[0]} * bins[1]; ++bin) {
        const auto [top, bottom] = span(box, 0, static_cast<int>(bin / bins[1]));
        const auto [left, right] = span(box, 1, static_cast<int>(bin % bins[1]));
        results[bin] = top < bottom && left < right ? -INFINITY : 0;
        for (int64_t y = top; y < bottom; ++y) {
          for (int64_t x = left; x < right; ++x) results[bin] = std::max(results[bin], plane[y * in[0].shape[3] + x]);
        }
      }
    })};
  };
}

}  // namespace

void declare_regions(Registry& op) {
  op("NonMaxSuppression").on_host(non_max_suppression);
  op("RoiAlign").on_host([](const Node& node) { return RoiAlign(node); }).build([](const Node& node) -> Lowering {
    const RoiAlign pooling(node);
    if (!pooling.is_regular()) return nullptr;
    return [pooling](const Inputs& in) { return pooling.lower(in); };
  });
  op("MaxRoiPool").on_host(max_roi_pool);
}

}  // namespace ortmlx::ops
