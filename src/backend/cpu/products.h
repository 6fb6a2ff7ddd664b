// Schedules products for the CPU, with their weights packed.
#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/steps/builder.h"
#include "fused/product.h"

namespace ortmlx::cpu {

steps::View schedule_product(steps::Builder& builder, const array& node);

// Packs `factor` [batch..., depth..., columns] into panels, as MatrixJob describes. Half-precision weights
// stay in half precision, unless it `widens`. The result is [batch..., elements of one packed matrix].
steps::View pack(steps::Builder& builder, const steps::View& factor, int batch_rank, PanelShape panels = panel_shape(),
                 bool widens = false);

MatrixJob job_with(const fused::Epilogue& epilogue, int columns, int result_stride, Type factor_type);

}  // namespace ortmlx::cpu
