// Schedules convolutions for the CPU, channels last.
#pragma once

#include "backend/steps/builder.h"

namespace ortmlx::cpu {

steps::View schedule_conv(steps::Builder& builder, const array& node);

}  // namespace ortmlx::cpu
