// Attention over caches that are passed by reference, which it also brings up to date.
#pragma once

#include "fused/check.h"

namespace ortmlx::fused {

// Inputs: the new queries, keys and values as [batch, heads, positions, size], a table of two Caches, the int32
// last row of each sequence, then cosines and sines [positions, pairs] if it rotates, and sinks [heads] if it has
// them. Outputs: the result [batch, positions, heads, size], and an empty tensor for each present, which keeps
// the update on the tape. Only the tuned back ends run it.
class CachedAttention final : public mx::Primitive {
 public:
  static constexpr auto kName = "CachedAttention";
  static constexpr int kWidestHead = 512;

  struct Settings {
    double scale, softcap;
    int window;  // 0 for none.
    bool causal, rotates, interleaved, has_sinks;
    Check positions;  // Against the table of angles.
  };

  explicit CachedAttention(Settings settings)
      : mx::Primitive(mx::default_stream(mx::Device::cpu)), settings(std::move(settings)) {}

  const char* name() const override { return kName; }
  void eval_cpu(const Arrays&, Arrays&) override { fail("CachedAttention reached MLX"); }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }

  Settings settings;
};

}  // namespace ortmlx::fused
