// How each primitive with a kernel, or with no need of one, becomes steps.
#pragma once

#include "backend/steps/builder.h"
#include "fused/window.h"

namespace ortmlx::steps {

// Emits the steps that compute a node, and returns where its result is.
using Scheduler = View (*)(Builder& builder, const array& node);

// Each returns null for a node that it does not handle.
Scheduler find_movement(const array& node);
Scheduler find_reduction(const array& node);
Scheduler find_accumulation(const array& node);
Scheduler find_window(const array& node);
Scheduler find_attention(const array& node, const Target& target);

// Binds all outputs of a fused::Repeat.
void schedule_repeat(Builder& builder, const array& node);

// Binds all outputs of a fused::CachedAttention.
void schedule_cached_attention(Builder& builder, const array& node);

// Operand 1 is `data` with stride 0 wherever an index chooses; those after it are the indices.
GatherJob gather_job(const std::vector<View>& operands, const View& data, const Axes& axes);
View wide_indices(Builder& builder, const array& indices);

// The shape of a convolution or pooling node with up to three spatial axes.
WindowShape window_shape(const array& node, const fused::Window& window);

}  // namespace ortmlx::steps
