#include "backend/cuda/transfer_list.h"

#include <cstring>

namespace ortmlx::cuda {
namespace {

// Null for ordinary host memory.
void* address_for_kernels(const void* tensor) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, tensor));
  return attributes.type == cudaMemoryTypeUnregistered ? nullptr : attributes.devicePointer;
}

}  // namespace

void TransferList::start() {
  constexpr size_t kMostTransfers = Layout::kLargestForKernel / Layout::kAlignment;
  if (!pinned_) pinned_ = allocate_pinned(Layout::kLargestForKernel + kMostTransfers * sizeof(Transfer));
  count_ = 0;
  deliveries_.clear();
}

void TransferList::add(Transfer whole) {
  for (size_t done = 0; done < whole.size; done += Transfer::kMostBytes) {
    list()[count_++] = {static_cast<std::byte*>(whole.to) + done, static_cast<const std::byte*>(whole.from) + done,
                        std::min(whole.size - done, Transfer::kMostBytes)};
  }
}

void TransferList::list_inputs(const Layout::Side& side, std::byte* memory, std::span<const void* const> tensors) {
  start();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (side.sizes[i] == 0) continue;
    const void* from = address_for_kernels(tensors[i]);
    if (from == nullptr) from = std::memcpy(pinned_.get() + side.offsets[i] - side.begin, tensors[i], side.sizes[i]);
    add({memory + side.offsets[i], from, side.sizes[i]});
  }
}

void TransferList::list_outputs(const Layout::Side& side, std::byte* memory, std::span<void* const> tensors) {
  start();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (side.sizes[i] == 0) continue;
    void* to = address_for_kernels(tensors[i]);
    if (to == nullptr) {
      to = pinned_.get() + side.offsets[i] - side.begin;
      deliveries_.push_back({tensors[i], to, side.sizes[i]});
    }
    add({to, memory + side.offsets[i], side.sizes[i]});
  }
}

void TransferList::deliver() const {
  for (const auto& [to, from, size] : deliveries_) std::memcpy(to, from, size);
}

}  // namespace ortmlx::cuda
