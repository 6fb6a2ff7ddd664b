// What a kernel is asked to do, with layouts worked out and addresses left open. Each job lists its
// operands; the result always comes first, and an absent operand is null.
#pragma once

#include "backend/steps/program.h"

namespace ortmlx::steps {

constexpr int kMaxLoopOperands = 8;

struct Operands {
  static constexpr int kMax = 16;
  void* at[kMax];

  template <class T>
  ORTMLX_ANYWHERE T* get(int index) const {
    return static_cast<T*>(at[index]);
  }
};

// Operands: the result, then whatever the program loads.
struct ElementwiseJob {
  Loop<kMaxLoopOperands> loop;
  Program program;
};

// Operands: the result, the data, then the int64 indices. Negative indices count from the end.
struct GatherJob {
  static constexpr int kMaxIndices = kMaxLoopOperands - 2;

  Loop<kMaxLoopOperands> loop;
  int element_size;
  int index_count;
  int64_t axis_sizes[kMaxIndices];
  int64_t axis_strides[kMaxIndices];

  // Where in the data the indices lead, at one step of the loop.
  ORTMLX_ANYWHERE int64_t chosen(const Operands& operands, const Offsets<kMaxLoopOperands>& at) const {
    int64_t offset = at.of[1];
    for (int k = 0; k < kMaxIndices; ++k) {
      if (k >= index_count) break;
      const int64_t index = operands.get<int64_t>(k + 2)[at.of[k + 2]];
      offset += (index < 0 ? index + axis_sizes[k] : index) * axis_strides[k];
    }
    return offset;
  }
};

// A fused::Blend. Operands: the float32 result, the rows, the indices, the float32 weights, all dense.
struct BlendJob {
  int64_t results;
  int taps, width;
  Type type;  // Of the rows.
};

// A gather in reverse. Operands: the dense updates, the result, which already holds the data, then the indices.
struct ScatterJob {
  GatherJob places;
  Type type;
  Opcode combine;  // `load` overwrites. With any other, the type is a domain.
};

// Running totals along the middle axis of dense [blocks, length, width]. Operands: the result, the data.
struct ScanJob {
  int64_t blocks, width;
  int length;
  Type type;
  Opcode combine;
  bool backwards, inclusive;

  template <class T>
  ORTMLX_ANYWHERE T identity() const {
    return combine == Opcode::Add ? 0 : 1;
  }
};

// Operands: the result, the data. Each of `parts` equal shares of the reduced elements gives a result of
// its own, `kept.count` elements after the one before.
struct ReduceJob {
  enum class Kind : uint8_t { sum, product, min, max };

  Loop<2> kept;
  Loop<1> reduced;
  Kind kind;
  Type data_type, result_type;
  int parts;
  double scale;
  bool along_kept;  // Neighbouring results, not neighbouring terms, are closest in memory.
};

// Operands: the result, the data, the scale, the bias. Rows are contiguous.
struct RowJob {
  enum class Kind : uint8_t { softmax, log_softmax, layer_norm, rms_norm };

  Loop<2> rows;
  int length;
  Kind kind;
  Type type;
  float epsilon;
};

// A window over dense [batch, depth, height, width, channels] tensors.
struct WindowShape {
  int batch, channels;
  int input[3], output[3], kernel[3], strides[3], dilations[3], pads_before[3], pads_after[3];
};

// The taps [first, last) of one window along one axis that fall inside the input.
struct Taps {
  int origin, first, last;
  int padded;  // How many fall inside the input or its padding.

  ORTMLX_ANYWHERE Taps(const WindowShape& shape, int axis, int position)
      : origin(position * shape.strides[axis] - shape.pads_before[axis]),
        first(below(shape, axis, 0)),
        last(below(shape, axis, shape.input[axis])),
        padded(below(shape, axis, shape.input[axis] + shape.pads_after[axis])) {}

 private:
  ORTMLX_ANYWHERE int below(const WindowShape& shape, int axis, int limit) const {
    const int room = limit - origin;
    const int dilation = shape.dilations[axis];
    const int count = room <= 0 ? 0 : (dilation == 1 ? room : (room - 1) / dilation + 1);
    return count < shape.kernel[axis] ? count : shape.kernel[axis];
  }
};

// Operands: the result, the data, and for a depthwise convolution its weights [taps, channels], bias and
// residual.
struct WindowJob {
  enum class Kind : uint8_t { max, mean, mean_with_padding, depthwise };

  WindowShape shape;
  Kind kind;
  Type type;
  Activation activation;
  bool is_planar;  // Instead the tensors are [batch, channels, height, width], and the weights [channels, taps].
};

// Which of `keys` each query sees.
struct Sight {
  int past = -1;   // How many come before the first query's own. If negative, all are seen.
  int window = 0;  // If not 0, only so many of the latest.

  ORTMLX_ANYWHERE int last(int query, int keys) const {
    return past < 0 || past + query >= keys ? keys : past + query + 1;
  }
  ORTMLX_ANYWHERE int first(int query, int keys) const {
    return window > 0 && last(query, keys) > window ? last(query, keys) - window : 0;
  }
};

// Operands: the result, Q, K, V, the mask. Rows are contiguous.
struct AttentionJob {
  enum Operand : uint8_t { kResult, kQueries, kKeys, kValues, kMask, kOperands };

  Loop<kOperands> heads;
  int64_t row_strides[kOperands];
  int queries, keys, depth, width;
  Type type;
  float scale;
  bool zero_undefined_rows;
  Sight sight;  // Only attention over caches limits it.
};

}  // namespace ortmlx::steps
