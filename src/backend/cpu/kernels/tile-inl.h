// The register tile of a matrix product, under products, convolutions and attention alike. Included
// once for each instruction set.
#if defined(ORTMLX_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTMLX_TILE_INL_H
#undef ORTMLX_TILE_INL_H
#else
#define ORTMLX_TILE_INL_H
#endif

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {

// Six rows of sums, one row of the panel and one broadcast fill the vector registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;
constexpr int kPanel = kTileVectors * kLanes;

struct Tile {
  const float* left[kTileRows];
  const int64_t* runs;  // Offsets into each row of the left factor.
  int run_count, run_length;
  const float* panel;  // [depth, columns rounded up to whole vectors].
  int columns;
  float* result;
  int64_t result_stride;
  bool continues = false;  // Starts from the sums that are in the result.
  bool finishes = true;    // Applies what follows.
  float alpha = 1;
  const float* bias = nullptr;
  const float* residual = nullptr;
  int64_t residual_stride = 0;
  bool relu = false;
  // The next panel is fetched from memory a little at each step, behind the arithmetic.
  uintptr_t prefetch = 0;
  int prefetch_step = 0;
};

struct FloatTerms {
  static HWY_INLINE Floats add(Floats a, Floats b) { return a + b; }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return hn::MulAdd(a, b, sum); }
};

// A lane holds four uint8 on the left, four int8 on the right, and an int32 in the sums.
struct ByteTerms {
  template <class T>
  static HWY_INLINE auto as(Floats x) {
    return hn::BitCast(hn::ScalableTag<T>(), x);
  }
  static HWY_INLINE Floats add(Floats a, Floats b) { return hn::BitCast(kFloats, as<int32_t>(a) + as<int32_t>(b)); }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return hn::BitCast(kFloats, hn::SumOfMulQuadAccumulate(hn::ScalableTag<int32_t>(), as<uint8_t>(a), as<int8_t>(b),
                                                           as<int32_t>(sum)));
  }
};

// Quicker without VNNI, but right only if each pair of products fits 16 bits.
struct SmallByteTerms : ByteTerms {
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    const hn::ScalableTag<int16_t> shorts;
    const auto pairs = hn::SatWidenMulPairwiseAdd(shorts, as<uint8_t>(a), as<int8_t>(b));
    return add(sum,
               hn::BitCast(kFloats, hn::WidenMulPairwiseAdd(hn::ScalableTag<int32_t>(), pairs, hn::Set(shorts, 1))));
  }
};

HWY_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

template <class Terms, int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  const int last_count = tile.columns - (kVectors - 1) * kLanes;
  const auto for_each_sum = [&](const auto& body) ORTMLX_INLINED {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) body(row, v, v + 1 < kVectors ? kLanes : last_count);
    }
  };
  float* const result = tile.result;
  const int64_t result_stride = tile.result_stride;
  Floats sums[kRows][kVectors];
  for_each_sum([&](int row, int v, int) ORTMLX_INLINED { sums[row][v] = splat(0); });

  const float* panel = tile.panel;
  uintptr_t prefetch = tile.prefetch;
  const int64_t prefetch_step = tile.prefetch_step;
  for (int run = 0; run < tile.run_count; ++run) {
    const int64_t end = tile.runs[run] + tile.run_length;
    int64_t k = tile.runs[run];
    // A single row waits for memory, which serves several streams faster than one.
    if constexpr (kRows == 1) {
      constexpr int kStreams = 4;
      const int64_t share = tile.run_length / kStreams;
      Floats parts[kStreams][kVectors];
      for (auto& part : parts) std::ranges::fill(part, splat(0));
      for (int64_t i = 0; i < share; ++i) {
        HWY_UNROLL(4)
        for (int64_t stream = 0; stream < kStreams; ++stream) {
          const int64_t step = stream * share + i;
          fetch(prefetch + step * prefetch_step);
          for_each_sum([&](int, int v, int) ORTMLX_INLINED {
            const Floats weights = hn::LoadU(kFloats, panel + (step * kVectors + v) * kLanes);
            parts[stream][v] = Terms::multiply_add(splat(tile.left[0][k + step]), weights, parts[stream][v]);
          });
        }
      }
      for (const auto& part : parts) {
        for_each_sum([&](int, int v, int) ORTMLX_INLINED { sums[0][v] = Terms::add(sums[0][v], part[v]); });
      }
      k += kStreams * share;
      panel += kStreams * share * kVectors * kLanes;
      prefetch += kStreams * share * prefetch_step;
    }
    for (; k < end; ++k, panel += kVectors * kLanes, prefetch += prefetch_step) {
      fetch(prefetch);
      for_each_sum([&](int row, int v, int) ORTMLX_INLINED {
        sums[row][v] =
            Terms::multiply_add(splat(tile.left[row][k]), hn::LoadU(kFloats, panel + v * kLanes), sums[row][v]);
      });
    }
  }

  const auto add = [&](const float* term, int64_t stride) ORTMLX_INLINED {
    for_each_sum([&](int row, int v, int n) ORTMLX_INLINED {
      sums[row][v] = Terms::add(sums[row][v], load(kFloats, term + row * stride + v * kLanes, n));
    });
  };
  if (tile.continues) add(result, result_stride);
  if (std::is_same_v<Terms, FloatTerms> && tile.finishes) {
    if (tile.alpha != 1) for_each_sum([&](int row, int v, int) ORTMLX_INLINED { sums[row][v] *= splat(tile.alpha); });
    if (tile.bias != nullptr) add(tile.bias, 0);
    if (tile.residual != nullptr) add(tile.residual, tile.residual_stride);
    if (tile.relu) for_each_sum([&](int row, int v, int) ORTMLX_INLINED { sums[row][v] = at_least(sums[row][v], 0); });
  }
  for_each_sum([&](int row, int v, int n)
                   ORTMLX_INLINED { store(kFloats, sums[row][v], result + row * result_stride + v * kLanes, n); });
}

template <class Terms>
void multiply(const Tile& tile, int rows) {
  static constexpr auto kKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{&multiply_tile<Terms, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  kKernels[(rows - 1) * kTileVectors + (tile.columns - 1) / kLanes](tile);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
// One instruction is not worth building every kernel for another of Highway's targets.
struct VnniTerms : ByteTerms {
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

inline auto byte_multiplier(bool /*are_small*/) {
  return __builtin_cpu_supports("avx512vnni") ? multiply<VnniTerms> : multiply<ByteTerms>;
}
#else
inline auto byte_multiplier(bool are_small) {
  return HWY_ARCH_X86 && are_small ? multiply<SmallByteTerms> : multiply<ByteTerms>;
}
#endif

// Copies rows that lie `stride` apart into a panel.
HWY_INLINE void pack_panel(float* panel, const float* from, int64_t stride, int depth, int columns) {
  for (int row = 0; row < depth; ++row, from += stride) {
    for_each_vector(columns, [&](int64_t i, int64_t n) ORTMLX_INLINED {
      hn::StoreU(load(kFloats, from + i, n), kFloats, panel);
      panel += kLanes;
    });
  }
}

// The height of the next tile. Two middling tiles run faster than a full one and a thin one.
HWY_INLINE int next_tile_rows(int64_t remaining) {
  return static_cast<int>(remaining <= kTileRows ? remaining
                                                 : (remaining < 2 * kTileRows - 2 ? (remaining + 1) / 2 : kTileRows));
}

}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
