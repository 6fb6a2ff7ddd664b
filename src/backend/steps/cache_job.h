// Attention over caches: first the new keys and values are appended, then each query attends.
#pragma once

#include "backend/steps/jobs.h"
#include "core/cache.h"

namespace ortmlx::steps {

// The result and the rotated queries are dense [batch, queries, heads, size]. Rows are contiguous, and start at
// multiples of 8 elements.
struct CacheJob {
  // The first five stand where those of an AttentionJob do.
  enum Operand : uint8_t {
    kResult,
    kRotated,
    kKeyCache,
    kValueCache,
    kLastRows,
    kQueries,
    kKeys,
    kValues,
    kCosines,
    kSines,
    kSinks,
    kBias,
    kScratch
  };

  int batch, queries, heads, cache_heads, size;
  int added;              // Rows of keys and values: as many as queries, or none.
  int64_t strides[3][3];  // Of the new queries, keys and values: batch, head, position.
  int64_t bias_strides[3];
  int pairs, angles;  // The columns and rows of the table of angles.
  int64_t check;      // Reports a position beyond that table.
  int window;
  float scale, softcap;
  Type type, cache_type;
  bool causal, interleaved, has_sinks, has_bias, zero_undefined_rows;

  ORTMLX_ANYWHERE int group() const { return heads / cache_heads; }
  ORTMLX_ANYWHERE Sight sight(int last_row) const { return {causal ? rows_before(last_row, queries) : -1, window}; }
  ORTMLX_ANYWHERE int64_t row_of(int sequence, int query, int head) const {
    return ((int64_t{sequence} * queries + query) * heads + head) * size;
  }

  // `operand` is kQueries, kKeys or kValues.
  template <class T>
  ORTMLX_ANYWHERE const T* new_row(const Operands& operands, int operand, int sequence, int head, int position) const {
    const int64_t* steps = strides[operand - kQueries];
    return operands.get<T>(operand) + sequence * steps[0] + head * steps[1] + position * steps[2];
  }

  // Null if there is no bias.
  template <class T>
  ORTMLX_ANYWHERE const T* bias_row(const Operands& operands, int sequence, int head, int query) const {
    return operands.get<T>(kBias) + sequence * bias_strides[0] + head * bias_strides[1] + query * bias_strides[2];
  }

  // Where the angles of a new token start in their tables.
  ORTMLX_ANYWHERE int64_t first_angle(int last_row, int query, Fault& fault) const {
    const int position = rows_before(last_row, queries) + query;
    if (position < angles) return int64_t{position} * pairs;
    if (pairs > 0) fault = {check, position};
    return 0;
  }

  template <class To, class T>
  ORTMLX_ANYWHERE void rotate_pair(To* to, const T* from, const T* cosines, const T* sines, int pair) const {
    const int first = interleaved ? 2 * pair : pair;
    const int second = interleaved ? first + 1 : first + pairs;
    const auto x = static_cast<float>(from[first]);
    const auto y = static_cast<float>(from[second]);
    const auto cosine = static_cast<float>(cosines[pair]);
    const auto sine = static_cast<float>(sines[pair]);
    to[first] = static_cast<To>(x * cosine - y * sine);
    to[second] = static_cast<To>(y * cosine + x * sine);
  }

  ORTMLX_ANYWHERE float score(float product) const {
    return softcap > 0 ? softcap * std::tanh(product * scale / softcap) : product * scale;
  }

  // Whether there are enough queries for plain attention's tiles, and nothing that those lack.
  bool suits_tiles() const { return queries >= 8 && softcap == 0 && !has_sinks && !has_bias && !zero_undefined_rows; }

  // The second half as plain attention, for `sequences` whose cached heads lie `head_stride` apart. The offset of
  // the mask numbers the sequence.
  AttentionJob attention(int sequences, int64_t head_stride) const {
    AttentionJob job{};
    job.heads = {3, int64_t{sequences} * heads, {sequences, cache_heads, group()}, {}};
    for (const int operand : {kResult, kRotated, kKeyCache, kValueCache}) {
      const bool is_cached = operand >= kKeyCache;
      int64_t* steps = job.heads.strides[operand];
      steps[0] = is_cached ? cache_heads * head_stride : row_of(1, 0, 0);
      steps[1] = is_cached ? head_stride : row_of(0, 0, group());
      steps[2] = is_cached ? 0 : size;
      job.row_strides[operand] = is_cached ? size : row_of(0, 1, 0);
    }
    job.heads.strides[AttentionJob::kMask][0] = 1;
    job.queries = queries;
    job.depth = job.width = size;
    job.type = type;
    job.scale = scale;
    job.sight = {causal ? 0 : -1, window};
    return job;
  }
};

}  // namespace ortmlx::steps
