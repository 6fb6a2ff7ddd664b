// Values in few bits: weights that stay so until a product reads them, and activations rounded to bytes.
#pragma once

#include "fused/fused.h"

namespace ortmlx::fused {

// (code - zero) * scale as a right factor [depth, columns]. Inputs: the packed codes [columns, bytes], the scales
// [columns, blocks], and zeros like them unless those are all the middle code. It is never folded.
struct Dequantize {
  static constexpr auto kName = "Dequantize";
  int bits, block, depth;
  bool allows_bytes;  // The left factor may be rounded to int8, block by block.

  array define(const Arrays& inputs) const;
  bool operator==(const Dequantize&) const = default;
};

// The fields of the bytes along the last axis, lowest first.
array unpack_codes(const array& bytes, int bits);

// The least and the greatest of a tensor's elements and zero.
struct Range {
  static constexpr auto kName = "Range";

  array define(const Arrays& inputs) const;
  bool operator==(const Range&) const = default;
};

// round(x / scale) + zero, saturated to an integer type. NaN gives the least value. Inputs: x, the scale, and the
// zero point as float32.
struct Quantize {
  static constexpr auto kName = "Quantize";
  Type type;

  array define(const Arrays& inputs) const;
  bool operator==(const Quantize&) const = default;
};

// Passes a constant on, but keeps what is computed from it from being folded.
struct Unfolded {
  static constexpr auto kName = "Unfolded";

  array define(const Arrays& inputs) const { return inputs[0]; }
  bool operator==(const Unfolded&) const = default;
};

inline array unfolded(const array& x) { return make(Unfolded{}, x.shape(), {x}); }

}  // namespace ortmlx::fused
