// The activations that kernels can apply to their results.
#pragma once

#include <cstdint>

namespace ortmlx {

enum class Activation : uint8_t { none, relu, relu6, gelu, gelu_tanh, silu, hard_swish };

}  // namespace ortmlx
