// Products with weights of 2, 4 or 8 bits, which are unpacked in registers. A lane belongs to a column.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/quantized.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

using Job = QuantizedJob;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<int32_t> kIntegers;

constexpr int kVectors = Job::kPanelVectors;
constexpr int kWidth = kVectors * kLanes;
constexpr int kMostRows = HWY_REGISTERS >= 32 ? 6 : 2;
constexpr int kBlockRows = 16 * kMostRows;
constexpr int kBytesFetchedAhead = 4096;

// Rounds one block to int8, in the order in which the fields of a word of codes are taken out. It is followed by
// its scale and by minus the sum of its bytes.
template <int kBits>
HWY_INLINE void round_block(float* to, const float* from, int count, int block) {
  constexpr int kFields = 8 / kBits;
  Floats top = splat(0);
  Floats poison = splat(0);
  for_each_vector(count, [&](int64_t i, int64_t n) ORTMLX_INLINED {
    const Floats x = load(kFloats, from + i, n);
    top = hn::Max(top, hn::Abs(x));
    poison += x - x;
  });
  const float scale = hn::ReduceMax(kFloats, top) / 127;
  const Floats gain = splat(std::isnormal(scale) ? 1 / scale : 0);
  auto* bytes = reinterpret_cast<int8_t*>(to);
  auto sum = hn::Zero(kIntegers);
  const hn::Rebind<int8_t, decltype(kIntegers)> narrow;
  for (int i = 0; i < block; i += kLanes) {
    const auto rounded = hn::NearestInt(load(kFloats, from + i, std::max(count - i, 0)) * gain);
    sum += rounded;
    hn::StoreU(hn::DemoteTo(narrow, rounded), narrow, bytes + i);
  }
  const hn::FixedTag<int8_t, 16> sixteen;
  static constexpr auto kOrder = [] {
    std::array<int8_t, 16> order{};
    for (int i = 0; i < 16; ++i)
      order[i] = static_cast<int8_t>(i / (4 * kFields) * 4 * kFields + i % 4 * kFields + i / 4 % kFields);
    return order;
  }();
  for (int i = 0; i < block; i += 16) {
    hn::StoreU(hn::TableLookupBytes(hn::LoadU(sixteen, bytes + i), hn::LoadU(sixteen, kOrder.data())), sixteen,
               bytes + i);
  }
  to[block / 4] = scale + hn::ReduceSum(kFloats, poison);
  to[block / 4 + 1] = static_cast<float>(-hn::ReduceSum(kIntegers, sum));
}

// One panel for a few rows.
struct Piece {
  const float* left[kMostRows];
  const uint32_t* codes;
  const float *scales, *zeros;
  float sums[kMostRows][kWidth];
};

template <class Terms, int kBits, int kRows>
HWY_NOINLINE void multiply_piece(const Job& job, Piece& piece) {
  constexpr bool kOfBytes = !std::is_same_v<Terms, FloatTerms>;
  constexpr int kFields = (kOfBytes ? 8 : 32) / kBits;
  constexpr uint32_t kMask = ((1U << kBits) - 1) * (kOfBytes ? 0x01010101U : 1U);
  const auto for_each_sum = [&](const auto& body) ORTMLX_INLINED {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(2)
      for (int v = 0; v < kVectors; ++v) body(row, v);
    }
  };
  Floats sums[kRows][kVectors];
  for_each_sum([&](int row, int v) ORTMLX_INLINED { sums[row][v] = splat(0); });
  const int words = job.block * kBits / 32;
  const uint32_t* codes = piece.codes;
  int64_t k = 0;
  for (int64_t block = 0; block < job.blocks; ++block) {
    const auto scale = [&](int v)
                           ORTMLX_INLINED { return hn::LoadU(kFloats, piece.scales + block * kWidth + v * kLanes); };
    const auto zero = [&](int v) ORTMLX_INLINED {
      return piece.zeros == nullptr ? splat(1 << (kBits - 1))
                                    : hn::LoadU(kFloats, piece.zeros + block * kWidth + v * kLanes);
    };
    Floats terms[kRows][kVectors];
    Floats zeros[kVectors];
    for_each_sum([&](int row, int v) ORTMLX_INLINED {
      terms[row][v] = splat(0);
      if (!kOfBytes && row == 0) zeros[v] = zero(v);
    });
    for (int word = 0; word < words; ++word, codes += kWidth, k += kFields) {
      for (int line = 0; line < kWidth; line += 16) __builtin_prefetch(codes + line + kBytesFetchedAhead / 4);
      HWY_UNROLL(16)
      for (int field = 0; field < kFields; ++field) {
        Floats right[kVectors];
        for_each_sum([&](int row, int v) ORTMLX_INLINED {
          if (row == 0) {
            const Words fields =
                hn::ShiftRightSame(hn::LoadU(kWords, codes + v * kLanes), field * kBits) & hn::Set(kWords, kMask);
            if constexpr (kOfBytes) right[v] = hn::BitCast(kFloats, fields);
            else right[v] = hn::ConvertTo(kFloats, hn::BitCast(kIntegers, fields)) - zeros[v];
          }
          terms[row][v] = Terms::multiply_add(right[v], splat(piece.left[row][k + field]), terms[row][v]);
        });
      }
    }
    for_each_sum([&](int row, int v) ORTMLX_INLINED {
      Floats term = terms[row][v];
      if constexpr (kOfBytes) {
        term =
            hn::MulAdd(zero(v), splat(piece.left[row][k + 1]), hn::ConvertTo(kFloats, hn::BitCast(kIntegers, term))) *
            splat(piece.left[row][k]);
      }
      sums[row][v] = hn::MulAdd(term, scale(v), sums[row][v]);
    });
    if constexpr (kOfBytes) k += 2;
  }
  for_each_sum([&](int row, int v) ORTMLX_INLINED { hn::StoreU(sums[row][v], kFloats, piece.sums[row] + v * kLanes); });
}

// Rows up to the next height that has a kernel repeat the last one.
template <class Terms, int kBits>
void multiply_rows(const Job& job, Piece& piece, int rows) {
  if (rows == 1) multiply_piece<Terms, kBits, 1>(job, piece);
  else if (rows == 2) multiply_piece<Terms, kBits, 2>(job, piece);
  else multiply_piece<Terms, kBits, kMostRows>(job, piece);
}

template <int kBits>
auto multiplier_for(const Job& job) {
  if (!job.of_bytes) return multiply_rows<FloatTerms, kBits>;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return multiply_rows<VnniTerms, kBits>;
#endif
  return multiply_rows<std::conditional_t<kBits == 8, ByteTerms, SmallByteTerms>, kBits>;
}

template <int kBits>
void prepare_row(const Job& job, float* to, const float* from) {
  if (!job.of_bytes) {
    std::fill(std::copy_n(from, job.depth, to), to + job.prepared_length(), 0.0F);
    return;
  }
  for (int start = 0; start < job.depth; start += job.block, to += job.block / 4 + 2) {
    round_block<kBits>(to, from + start, std::min(job.block, job.depth - start), job.block);
  }
}

void finish_piece(const Job& job, const Operands& operands, const Piece& piece, int64_t row, int rows, int column) {
  const int width = std::min(kWidth, job.columns - column);
  float* const first = operands.get<float>(Job::kResult) + row * job.columns + column;
  const float* bias = operands.get<float>(Job::kBias);
  const float* residual = operands.get<float>(Job::kResidual);
  for (int64_t i = 0; i < rows; ++i) {
    for_each_vector(width, [&](int64_t at, int64_t n) ORTMLX_INLINED {
      Floats y = load(kFloats, piece.sums[i] + at, n) * splat(job.alpha);
      if (bias != nullptr) y += load(kFloats, bias + column + at, n);
      if (residual != nullptr) y += load(kFloats, residual + (row + i) * job.columns + column + at, n);
      store(kFloats, y, first + i * job.columns + at, n);
    });
  }
  activate(first, first, width, job.activation, rows, job.columns);
}

template <int kBits>
void multiply_codes(const Job& job, const Operands& operands, const Frame& frame) {
  const int64_t length = job.prepared_length();
  float* const prepared = operands.get<float>(Job::kPrepared);
  parallel_for(frame.threads, job.rows.count, job.depth, [&](int64_t first, int64_t last) HWY_ATTR {
    for (int64_t row = first; row < last; ++row) {
      prepare_row<kBits>(job, prepared + row * length, operands.get<float>(Job::kLeft) + job.rows.at(row).of[0]);
    }
  });

  const auto multiply = multiplier_for<kBits>(job);
  const int64_t panels = ceil_div(job.columns, kWidth);
  const double cycles = (4.0 + static_cast<double>(std::min<int64_t>(job.rows.count, kBlockRows))) * job.depth / 2;
  parallel_for(frame.threads, ceil_div<int64_t>(job.rows.count, kBlockRows) * panels, cycles,
               [&](int64_t first, int64_t last) HWY_ATTR {
                 Piece piece;
                 for (int64_t unit = first; unit < last; ++unit) {
                   const int64_t offset = unit % panels * kWidth * job.blocks;
                   piece.codes = operands.get<uint32_t>(Job::kCodes) + offset * (job.block * kBits / 32);
                   piece.scales = operands.get<float>(Job::kScales) + offset;
                   piece.zeros =
                       operands.at[Job::kZeros] == nullptr ? nullptr : operands.get<float>(Job::kZeros) + offset;
                   const int64_t end = std::min(job.rows.count, (unit / panels + 1) * kBlockRows);
                   for (int64_t row = unit / panels * kBlockRows; row < end; row += kMostRows) {
                     const auto rows = static_cast<int>(std::min<int64_t>(kMostRows, end - row));
                     for (int i = 0; i < kMostRows; ++i)
                       piece.left[i] = prepared + (row + std::min(i, rows - 1)) * length;
                     multiply(job, piece, rows);
                     finish_piece(job, operands, piece, row, rows, static_cast<int>(unit % panels) * kWidth);
                   }
                 }
               });
}

void quantized_product(const Job& job, const Operands& operands, const Frame& frame) {
  (job.bits == 2 ? multiply_codes<2> : (job.bits == 4 ? multiply_codes<4> : multiply_codes<8>))(job, operands, frame);
}

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const QuantizedJob& job) { return bind_job(ORTMLX_DISPATCH(quantized_product), job); }

}  // namespace ortmlx::cpu
#endif
