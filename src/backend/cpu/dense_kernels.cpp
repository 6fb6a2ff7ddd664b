#include "backend/cpu/dense_kernels.h"

#include <numeric>

#include "backend/cpu/kernels/dispatch.h"
#include "fused/ranking.h"

namespace ortmlx::cpu {
namespace {

using namespace steps;

// Calls `use` with a function object for one of the arithmetic opcodes.
template <class T, class Use>
void with_combiner(Opcode opcode, Use use) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, decltype(+T{}), float>;
  const auto known = [&]<Opcode kOpcode>() {
    use([](T a, T b) {
      with_function<Wide>(
          kOpcode, [&](auto function) { a = static_cast<T>(function(static_cast<Wide>(a), static_cast<Wide>(b))); });
      return a;
    });
  };
  if (opcode == Opcode::Add) known.template operator()<Opcode::Add>();
  else if (opcode == Opcode::Multiply) known.template operator()<Opcode::Multiply>();
  else if (opcode == Opcode::Maximum) known.template operator()<Opcode::Maximum>();
  else if (opcode == Opcode::Minimum) known.template operator()<Opcode::Minimum>();
  else use([](T, T b) { return b; });
}

int64_t count_from(const array& x, int axis) { return element_count({x.shape().begin() + axis, x.shape().end()}); }

Kernel arange(const array& node) {
  return [state = state_of<mx::Arange>(node), count = node.size(), type = type_of(node)](const Operands& operands,
                                                                                         const Frame&) {
    const auto [start, stop, step] = state;
    with_host_type(type, [&, first = start, delta = step]<class T>(T) {
      for (size_t i = 0; i < count; ++i) operands.get<T>(0)[i] = static_cast<T>(first + static_cast<double>(i) * delta);
    });
  };
}

template <class T>
Kernel scan(const array& node) {
  const auto [kind, axis, backwards, inclusive] = state_of<mx::Scan>(node);
  if (node.dtype() != node.inputs()[0].dtype()) return nullptr;
  const int64_t length = node.shape(axis);
  const int64_t width = count_from(node, axis + 1);
  return [=, sums = kind == mx::Scan::Sum, step = backwards ? -width : width, lag = inclusive ? 0 : 1,
          blocks = static_cast<int64_t>(node.size()) / (length * width)](const Operands& operands, const Frame& frame) {
    with_combiner<T>(sums ? Opcode::Add : Opcode::Multiply, [&](auto combine) {
      parallel_for(frame.threads, blocks, 2.0 * static_cast<double>(length * width), [&](int64_t first, int64_t last) {
        for (int64_t block = first; block < last; ++block) {
          const int64_t start = (block * length + (step < 0 ? length - 1 : 0)) * width;
          T* to = operands.get<T>(0) + start;
          const T* from = operands.get<T>(1) + start;
          for (int64_t i = 0; i < width; ++i) to[i] = lag == 0 ? from[i] : static_cast<T>(sums ? 0 : 1);
          T running = to[0];
          for (int64_t k = 1; k < length; ++k) {
            if (width == 1) to[k * step] = running = combine(running, from[(k - lag) * step]);
            for (int64_t i = 0; width > 1 && i < width; ++i)
              to[k * step + i] = combine(to[(k - 1) * step + i], from[(k - lag) * step + i]);
          }
        }
      });
    });
  };
}

// For int64 indices into the leading axes, which is how the operators scatter.
template <class T>
Kernel scatter(const array& node) {
  const auto [kind, axes] = state_of<mx::Scatter>(node);
  const Arrays& inputs = node.inputs();
  const auto indexed = static_cast<int>(axes.size());
  const int64_t width = count_from(node, indexed);
  if (axes.empty() || axes != axis_range(0, indexed) || inputs[1].dtype() != mx::int64 ||
      inputs.back().size() != inputs[1].size() * width) {
    return nullptr;
  }
  const Opcode opcode = kind == mx::Scatter::Sum    ? Opcode::Add
                        : kind == mx::Scatter::Prod ? Opcode::Multiply
                        : kind == mx::Scatter::Max  ? Opcode::Maximum
                        : kind == mx::Scatter::Min  ? Opcode::Minimum
                                                    : Opcode::load;
  return
      [=, shape = node.shape(), size = node.size(), count = inputs[1].size()](const Operands& operands, const Frame&) {
        T* result = operands.get<T>(0);
        std::copy_n(operands.get<T>(1), size, result);
        with_combiner<T>(opcode, [&](auto combine) {
          const T* update = operands.get<T>(indexed + 2);
          for (size_t n = 0; n < count; ++n, update += width) {
            int64_t row = 0;
            for (int axis = 0; axis < indexed; ++axis) {
              const int64_t index = operands.get<int64_t>(axis + 2)[n];
              row = row * shape[axis] + (index < 0 ? index + shape[axis] : index);
            }
            std::transform(update, update + width, result + row * width, result + row * width,
                           [&](T b, T a) { return combine(a, b); });
          }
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
  if (node.inputs().empty()) return nullptr;
  return with_host_type(type_of(node.inputs()[0]), [&]<class T>(T) -> Kernel {
    if (name == "CumSum" || name == "CumProd") return scan<T>(node);
    if (name == "Scatter" || name.starts_with("Scatter ")) return scatter<T>(node);
    return name == fused::TopPositions::kName ? top_positions<T>(node) : nullptr;
  });
}

}  // namespace ortmlx::cpu
