// Pooling, depthwise convolution and unfolding. Each thread makes one vector of channels.
#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

using Kind = WindowJob::Kind;

constexpr int kThreads = 128;

// Returns the remainder, and leaves the quotient in `n`.
ORTMLX_DEVICE int peel(int64_t& n, int divisor) {
  const int64_t whole = n;
  n = quotient(n, divisor);
  return static_cast<int>(whole - n * divisor);
}

ORTMLX_ANYWHERE int64_t vector_count(const WindowShape& shape, int length) {
  return int64_t{shape.batch} * shape.output[0] * shape.output[1] * shape.output[2] * ceil_div(shape.channels, length);
}

template <class T, Kind kKind>
__global__ __launch_bounds__(kThreads) void slide(const __grid_constant__ WindowJob job,
                                                  const __grid_constant__ Operands operands) {
  constexpr int kLength = kVector<T>;
  const WindowShape& shape = job.shape;
  const int64_t channels = shape.channels;
  await_inputs();
  for (int64_t item = first_item(); item < vector_count(shape, kLength); item += item_stride()) {
    int64_t rest = item;
    const int channel = peel(rest, ceil_div(shape.channels, kLength)) * kLength;
    const int count = shape.channels - channel;
    const int64_t result_at = rest * channels + channel;
    const Taps wide(shape, 2, peel(rest, shape.output[2]));
    const Taps high(shape, 1, peel(rest, shape.output[1]));
    const Taps deep(shape, 0, peel(rest, shape.output[0]));

    Pack<float, kLength> y;
#pragma unroll
    for (float& value : y.at) value = kKind == Kind::max ? -INFINITY : 0;
    for (int d = deep.first; d < deep.last; ++d) {
      for (int h = high.first; h < high.last; ++h) {
        const int64_t line = (rest * shape.input[0] + deep.origin + d * shape.dilations[0]) * shape.input[1] +
                             high.origin + h * shape.dilations[1];
        const T* from = operands.get<T>(1) + (line * shape.input[2] + wide.origin) * channels + channel;
        const int64_t weight_at = (int64_t{d} * shape.kernel[1] + h) * shape.kernel[2] * channels + channel;
#pragma unroll 3
        for (int w = wide.first; w < wide.last; ++w) {
          const auto x = converted<float>(load<kLength>(from + w * shape.dilations[2] * channels, count));
          if constexpr (kKind == Kind::depthwise) {
            const auto weights = converted<float>(load<kLength>(operands.get<T>(2) + weight_at + w * channels, count));
#pragma unroll
            for (int i = 0; i < kLength; ++i) y.at[i] += x.at[i] * weights.at[i];
          } else if constexpr (kKind == Kind::max) {
#pragma unroll
            for (int i = 0; i < kLength; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(y.at[i]) : "f"(x.at[i]));
          } else {
            add_to(y, x);
          }
        }
      }
    }
    if constexpr (kKind == Kind::depthwise) {
      if (operands.at[3] != nullptr) add_to(y, load<kLength>(operands.get<T>(3) + channel, count));
      if (operands.at[4] != nullptr) add_to(y, load<kLength>(operands.get<T>(4) + result_at, count));
      activate(y, job.activation);
    } else if constexpr (kKind == Kind::mean) {
      const int size = job.kind == Kind::mean_with_padding
                           ? deep.padded * high.padded * wide.padded
                           : (deep.last - deep.first) * (high.last - high.first) * (wide.last - wide.first);
#pragma unroll
      for (float& value : y.at) value /= static_cast<float>(size);
    }
    store(operands.get<T>(0) + result_at, converted<T>(y), count);
  }
}

struct Unfolding {
  UnfoldJob job;
  Divisor channel;
  int64_t vectors;
};

template <class T>
__global__ __launch_bounds__(kThreads) void unfold(const __grid_constant__ Unfolding plan,
                                                   const __grid_constant__ Operands operands) {
  constexpr int kLength = kVector<T>;
  const UnfoldJob& job = plan.job;
  const WindowShape& window = job.window;
  await_inputs();
  for (int64_t item = first_item(); item < plan.vectors; item += item_stride()) {
    int64_t rest = item;
    const int first = peel(rest, job.padded / kLength) * kLength;
    const T* line = operands.get<T>(1) + peel(rest, job.groups) * window.channels * job.strides[1];
    const int origin = peel(rest, window.output[2]) * window.strides[2] - window.pads_before[2];
    line += peel(rest, window.input[1]) * job.strides[3];
    line += peel(rest, window.input[0]) * job.strides[2];
    line += rest * job.strides[0];
    Pack<T, kLength> vector;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      int tap = first + i;
      const int channel = plan.channel.peel(tap);
      const int x = origin + tap * window.dilations[2];
      const bool is_inside = tap < window.kernel[2] && x >= 0 && x < window.input[2];
      vector.at[i] = is_inside ? line[channel * job.strides[1] + x * job.strides[4]] : T{};
    }
    store(operands.get<T>(0) + item * kLength, vector, kLength);
  }
}

}  // namespace

Kernel make_kernel(const WindowJob& job) {
  return with_float_type(job.type, [&]<class T>(T) {
    const auto kernel = job.kind == Kind::depthwise ? slide<T, Kind::depthwise>
                        : job.kind == Kind::max     ? slide<T, Kind::max>
                                                    : slide<T, Kind::mean>;
    return bind_job(kernel, Grid::covering(vector_count(job.shape, kVector<T>), kThreads), job);
  });
}

Kernel make_kernel(const UnfoldJob& job) {
  const WindowShape& window = job.window;
  const int64_t vectors = int64_t{window.batch} * window.input[0] * window.input[1] * window.output[2] * job.groups *
                          (job.padded / vector_length(job.type));
  return bind_job(is_half(job.type) ? unfold<uint16_t> : unfold<uint32_t>, Grid::covering(vectors, kThreads),
                  {job, Divisor(window.channels), vectors});
}

}  // namespace ortmlx::cuda
