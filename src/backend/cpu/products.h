// Lays out matrix products and convolutions for the CPU's one matrix kernel.
#pragma once

#include "backend/steps/builder.h"

namespace ortmlx::cpu {

steps::View schedule_product(steps::Builder& builder, const array& node);
steps::View schedule_conv(steps::Builder& builder, const array& node);

}  // namespace ortmlx::cpu
