// The parts that all attention operators are made of. Heads are [batch, heads, positions, size].
#pragma once

#include "ops/value.h"

namespace ortmlx::ops {

// From [batch, positions, heads * size], and back.
array split_heads(const array& x, int64_t heads);
array merge_heads(const array& x);

// Appends heads to a cache, if there is one.
array after_past(const Value& past, const array& x);

// Where each sequence of a packed batch starts, and then `tokens`, from a host input.
std::vector<int> sequence_starts(const Inputs& in, size_t index, int tokens);

// Several query heads may share each head of keys and values.
class Attending {
 public:
  // A scale of 0 stands for the usual one.
  Attending(array queries, array keys, array values, double scale, double softcap = 0);

  // Each broadcasts to [batch, heads, queries, keys]. A query without any allowed key gives zeros.
  void add_bias(const array& bias);
  void allow(const array& allowed);

  // How far each key lies behind each query, if `offset` keys come before the first query.
  array distances(const array& offset) const;

  enum class Stage : uint8_t { scaled, capped, biased, weights };
  array scores(Stage stage) const;
  array result() const;

 private:
  Shape score_shape() const;
  array shared(const array& x) const;

  array queries_, keys_, values_;
  double scale_, softcap_;
  Value bias_;
};

// Cuts the last axis, which must be long enough.
array first_angles(const array& angles, int pairs);

// Rotates the leading elements of each head by angles whose cosines and sines are [batch, positions, pairs].
array rotate(const array& heads, const array& cosines, const array& sines, bool interleaved);

// Runs `layer` on the tokens [start, stop) of each sequence, and joins its results along their first axes.
Arrays for_each_sequence(const std::vector<int>& starts,
                         const std::function<Arrays(int sequence, int start, int stop)>& layer);

}  // namespace ortmlx::ops
