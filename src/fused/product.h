// Matrix products, and the epilogue that they share with convolutions.
#pragma once

#include "core/activation.h"
#include "fused/fused.h"

namespace ortmlx::fused {

// activation(alpha * sums + bias + residual). The bias (one value for each channel) and the residual
// (shaped like the result) follow the two factors in the list of inputs.
struct Epilogue {
  double alpha = 1;
  bool has_bias = false;
  bool has_residual = false;
  Activation activation = Activation::none;

  std::optional<array> bias(const Arrays& inputs) const;
  std::optional<array> residual(const Arrays& inputs) const;
  array apply(const array& sums, const Arrays& inputs, int channel_axis) const;
  bool operator==(const Epilogue&) const = default;
};

// [..., M, K] times [..., K, N]. The second factor has the first one's batch dimensions, or none.
struct Product {
  static constexpr auto kName = "Product";
  Epilogue epilogue;

  array define(const Arrays& inputs) const;
  bool operator==(const Product&) const = default;
};

// NumPy's matmul, for any numeric type. `alpha` must be 1 for integers.
array product(const array& a, const array& b, double alpha = 1);

// A product of uint8 by int8, shaped like Product, with exact int32 sums. The depth is a multiple of 4.
struct ByteProduct {
  static constexpr auto kName = "ByteProduct";

  array define(const Arrays& inputs) const;
  bool operator==(const ByteProduct&) const = default;
};

// Of two matrices or batches of them.
array byte_product(const array& a, const array& b);

// Between each row of `a` and each row of `b`.
array squared_distances(const array& a, const array& b);

}  // namespace ortmlx::fused
