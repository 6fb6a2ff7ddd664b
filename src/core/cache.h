// The keys or values of earlier tokens. They reach kernels by reference, so their length is no part of a plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ortmlx {

// How many rows were there before `added` new ones, given the position of the last row. In a first prompt that
// is padded on the right, the last row is one of the new ones.
constexpr int rows_before(int last, int added) { return last + 1 > added ? last + 1 - added : 0; }

// One run's past and present, both [batch, heads, capacity, size]. They may be the same memory.
struct Cache {
  const std::byte* past;
  std::byte* present;
  std::byte* echo;  // If set, it receives the new rows too, as [batch, heads, added, size].
  int past_capacity, present_capacity;

  // Only the host reads the rest.
  const int32_t* last_rows;  // For each sequence of the batch.
  int batch, heads, added, row_bytes;
  bool past_on_device, present_on_device;

  int64_t all_heads() const { return int64_t{batch} * heads; }
  size_t bytes(int64_t rows) const { return static_cast<size_t>(rows) * row_bytes; }
  int kept(int64_t head) const { return rows_before(last_rows[head / heads], added); }

  // Fills one head of a present in host memory, but for the new rows, and returns where those go.
  std::byte* carry_over(int64_t head) const {
    std::byte* first = present + bytes(head * present_capacity);
    const int rows = kept(head);
    if (present != past) {
      if (rows > 0) std::memcpy(first, past + bytes(head * past_capacity), bytes(rows));
      std::memset(first + bytes(rows + added), 0, bytes(present_capacity - rows - added));
    }
    return first + bytes(rows);
  }
};

}  // namespace ortmlx
