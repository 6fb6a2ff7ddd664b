// A loop with a known number of trips, kept as a loop so that its body is planned once.
#pragma once

#include "tape/tape.h"

namespace ortmlx::fused {

// Inputs: the first states, the scanned tensors, then whatever else the body reads. Outputs: the last states,
// then the body's other outputs, stacked. The body has its inputs and outputs in the same order.
class Repeat final : public mx::Primitive {
 public:
  static constexpr auto kName = "Repeat";

  Repeat(int trips, size_t states, size_t scanned, Tape body)
      : mx::Primitive(mx::default_stream(mx::Device::cpu)),
        trips(trips),
        states(states),
        scanned(scanned),
        body(std::move(body)) {}

  // Null for any other node.
  static Repeat* of(const array& node) { return is(node, kName) ? static_cast<Repeat*>(&node.primitive()) : nullptr; }

  const char* name() const override { return kName; }
  void eval_cpu(const Arrays&, Arrays&) override { fail("Repeat reached MLX without being unrolled"); }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }

  int trips;
  size_t states, scanned;
  Tape body;
};

// `body` takes the states and one slice of each scanned tensor, and returns the next states and the slices to
// stack. What it computes from other arrays alone is done once. Gives nothing if a state changes its shape.
std::optional<Arrays> repeat(int trips, const Arrays& states, const Arrays& scanned,
                             const std::function<Arrays(const Arrays&)>& body);

// Writes out every trip of every loop.
void unroll(Tape& tape);

}  // namespace ortmlx::fused
