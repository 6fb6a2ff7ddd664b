#include "backend/cpu/dense_kernels.h"

#include <numeric>

#include "backend/cpu/kernels/dispatch.h"
#include "fused/quantized.h"
#include "fused/ranking.h"

namespace ortmlx::cpu {
namespace {

using namespace steps;

Kernel arange(const array& node) {
  return [state = state_of<mx::Arange>(node), count = node.size(), type = type_of(node)](const Operands& operands,
                                                                                         const Frame&) {
    const auto [start, stop, step] = state;
    with_host_type(type, [&, first = start, delta = step]<class T>(T) {
      for (size_t i = 0; i < count; ++i) operands.get<T>(0)[i] = static_cast<T>(first + static_cast<double>(i) * delta);
    });
  };
}

// Keeps the candidates that beat the worst one so far, and thins them out whenever they have doubled.
template <class T, bool kLargest>
void rank_row(const T* row, int length, size_t count, int64_t* best, std::vector<std::pair<T, int>>& kept) {
  // NOLINTNEXTLINE(misc-redundant-expression)
  const auto beats = [](T a, T b) { return kLargest ? !(a <= b) && b == b : !(a >= b) && a == a; };
  const auto precedes = [&](const auto& a, const auto& b) {
    return beats(a.first, b.first) || (!beats(b.first, a.first) && a.second < b.second);
  };
  const auto thin_out = [&] {
    std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end(), precedes);
    kept.resize(count);
    return kept.back().first;
  };
  kept.clear();
  int i = 0;
  for (; kept.size() < count; ++i) kept.emplace_back(row[i], i);
  for (T bar = thin_out(); i < length; ++i) {
    if (!beats(row[i], bar)) continue;
    kept.emplace_back(row[i], i);
    if (kept.size() == 2 * count) bar = thin_out();
  }
  thin_out();
  std::ranges::sort(kept, precedes);
  for (const auto& entry : kept) *best++ = entry.second;
}

template <class T>
Kernel top_positions(const array& node) {
  const fused::TopPositions spec = *fused::as<fused::TopPositions>(node);
  return [spec, length = node.inputs()[0].shape(-1), rows = static_cast<int64_t>(node.size()) / spec.count](
             const Operands& operands, const Frame& frame) {
    parallel_for(frame.threads, rows, 2.0 * length + 100.0 * spec.count, [&](int64_t first, int64_t last) {
      thread_local std::vector<std::pair<T, int>> kept;
      const auto rank = spec.largest ? rank_row<T, true> : rank_row<T, false>;
      for (int64_t row = first; row < last; ++row) {
        rank(operands.get<T>(1) + row * length, length, spec.count, operands.get<int64_t>(0) + row * spec.count, kept);
      }
    });
  };
}

}  // namespace

Kernel dense_kernel(const array& node) {
  const std::string_view name = node.primitive().name();
  if (name == "Arange") return arange(node);
  const auto* quantize = fused::as<fused::Quantize>(node);
  if (name == fused::Range::kName || quantize != nullptr) {
    const Arrays& inputs = node.inputs();
    const auto count = static_cast<int64_t>(inputs[0].size());
    if (inputs[0].dtype() != mx::float32) return nullptr;
    if (quantize == nullptr) return make_range_kernel(count);
    const bool is_per_tensor = inputs[1].size() == 1 && inputs[2].size() == 1;
    return is_per_tensor && size_of(quantize->type) == 1 ? make_rounding_kernel(count, quantize->type) : nullptr;
  }
  if (name != fused::TopPositions::kName) return nullptr;
  return with_host_type(type_of(node.inputs()[0]), [&]<class T>(T) { return top_positions<T>(node); });
}

}  // namespace ortmlx::cpu
