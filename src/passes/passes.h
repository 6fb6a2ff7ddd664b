// Rewrites of a tape. They run once shapes are known and constants are folded, and match on structure
// alone, so every exporter's spelling and every operator that lowers to it gains alike.
#pragma once

#include "tape/tape.h"

namespace ortmlx::passes {

// GELU, SiLU, hard swish and ReLU6 from their parts.
void fuse_activations(Tape& tape);

// Layer normalisation, RMS normalisation and log-softmax from their parts.
void fuse_norms(Tape& tape);

// A rotary embedding that joins the halves of its heads anew, as one chain of elementwise operations on views.
void fuse_rotations(Tape& tape);

// Product, scale, mask, softmax, product.
void fuse_attention(Tape& tape);

// For the tape of one layer, whose inputs are its pasts and whose first outputs are their presents: the outputs with
// a fused::CachedAttention in place of appending and attending. Nothing if the tape does something else.
std::optional<Arrays> attend_by_reference(Tape& tape, const array& table, const array& last_rows);

// Scale, bias, residual and activation into the product or convolution before them.
void fuse_epilogues(Tape& tape);

// Float32 products, convolutions and attention, and what lies between them, as float16. Returns whether any.
bool halve_precision(Tape& tape);

// Products of one input with several weights, such as Q, K and V, into one product.
void merge_projections(Tape& tape);

// The RMS norm before a half-precision product of a few rows, and the product that it gates, into it.
void fuse_few_rows(Tape& tape);

}  // namespace ortmlx::passes
