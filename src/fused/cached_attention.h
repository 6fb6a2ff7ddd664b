// Attention over caches that are passed by reference, which it also brings up to date.
#pragma once

#include "fused/check.h"

namespace ortmlx::fused {

// Inputs: the new queries, keys and values as [batch, heads, positions, size], a table of two Caches, the int32
// last row of each sequence, then cosines and sines [positions, pairs] if it rotates, and last either sinks [heads]
// or a bias [batch, heads, positions, at least as many as there are keys]. Outputs: the result [batch, positions,
// heads, size], and an empty tensor for each present, which keeps the update on the tape. Only the tuned back ends
// run it.
class CachedAttention final : public mx::Primitive {
 public:
  static constexpr auto kName = "CachedAttention";
  static constexpr int kWidestHead = 512;

  struct Settings {
    double scale;
    double softcap = 0;
    int window = 0;
    bool causal = false, rotates = false, interleaved = false, has_sinks = false, has_bias = false;
    bool zero_undefined_rows = false;  // As in plain Attention.
    Check positions{};                 // Against the table of angles.

    bool operator==(const Settings&) const = default;
  };

  static bool takes_heads_of(int size) { return size % 8 == 0 && size <= kWidestHead; }
  static Arrays apply(Settings settings, const Arrays& inputs);

  explicit CachedAttention(Settings settings)
      : mx::Primitive(mx::default_stream(mx::Device::cpu)), settings(std::move(settings)) {}

  const char* name() const override { return kName; }
  bool is_equivalent(const mx::Primitive& other) const override {
    return settings == static_cast<const CachedAttention&>(other).settings;
  }
  void eval_cpu(const Arrays&, Arrays&) override { fail("CachedAttention reached MLX"); }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override { eval_cpu(inputs, outputs); }

  Settings settings;
};

}  // namespace ortmlx::fused
