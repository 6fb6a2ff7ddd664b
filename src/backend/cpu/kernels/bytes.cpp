// The two passes that turn a float32 tensor into bytes: finding its range, and rounding.
#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/bytes.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kChunk = 1024;

void find_range(const int64_t& count, const Operands& operands, const Frame& frame) {
  constexpr int kParts = 64;
  const int64_t share = round_up<int64_t>(std::max(ceil_div<int64_t>(count, kParts), kChunk), kLanes);
  float least[kParts] = {};
  float greatest[kParts] = {};
  parallel_for(frame.threads, ceil_div(count, share), 0.15 * static_cast<double>(share),
               [&](int64_t first, int64_t last) HWY_ATTR {
                 const float* from = operands.get<float>(1) + first * share;
                 Floats low[2] = {splat(0), splat(0)};
                 Floats high[2] = {splat(0), splat(0)};
                 auto nans = hn::MaskFalse(kFloats);
                 for_each_vector<2 * kLanes>(
                     std::min(count, last * share) - first * share, [&](int64_t i, int64_t n) ORTMLX_INLINED {
                       const Floats a = load(kFloats, from + i, n);
                       const Floats b = load(kFloats, from + i + kLanes, std::max<int64_t>(n - kLanes, 0));
                       low[0] = hn::Min(low[0], a), low[1] = hn::Min(low[1], b);
                       high[0] = hn::Max(high[0], a), high[1] = hn::Max(high[1], b);
                       nans = hn::Or(nans, hn::IsEitherNaN(a, b));
                     });
                 const bool has_nan = !hn::AllFalse(kFloats, nans);
                 least[first] = has_nan ? NAN : hn::ReduceMin(kFloats, hn::Min(low[0], low[1]));
                 greatest[first] = hn::ReduceMax(kFloats, hn::Max(high[0], high[1]));
               });
  const bool has_nan = std::ranges::any_of(least, [](float x) { return std::isnan(x); });
  operands.get<float>(0)[0] = has_nan ? NAN : std::ranges::min(least);
  operands.get<float>(0)[1] = has_nan ? NAN : std::ranges::max(greatest);
}

template <class Byte>
void round_to_bytes(const int64_t& count, const Operands& operands, const Frame& frame) {
  parallel_for(frame.threads, ceil_div(count, kChunk), 0.4 * kChunk, [&](int64_t first, int64_t last) HWY_ATTR {
    const float* from = operands.get<float>(1) + first * kChunk;
    Byte* to = operands.get<Byte>(0) + first * kChunk;
    const Floats scale = splat(*operands.get<float>(2));
    const Floats zero = splat(*operands.get<float>(3));
    const Floats low = splat(std::numeric_limits<Byte>::min());
    const hn::Rebind<Byte, decltype(kFloats)> bytes;
    for_each_vector(std::min(count, last * kChunk) - first * kChunk, [&](int64_t i, int64_t n) ORTMLX_INLINED {
      const Floats y = hn::Round(load(kFloats, from + i, n) / scale) + zero;
      const Floats bounded = hn::IfThenElse(y > low, hn::Min(y, low + splat(255)), low);
      store(bytes, hn::DemoteTo(bytes, hn::ConvertInRangeTo(hn::ScalableTag<int32_t>(), bounded)), to + i, n);
    });
  });
}

auto rounder(Type type) { return type == Type::u8 ? round_to_bytes<uint8_t> : round_to_bytes<int8_t>; }

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_range_kernel(int64_t count) { return bind_job(ORTMLX_DISPATCH(find_range), count); }
steps::Kernel make_rounding_kernel(int64_t count, Type type) { return bind_job(ORTMLX_DISPATCH(rounder)(type), count); }

}  // namespace ortmlx::cpu
#endif
