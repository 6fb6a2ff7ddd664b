// Shows a scope in NVIDIA's profilers while a timeline is being written.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include "core/timeline.h"

namespace ortmlx::cuda {

class ProfilerRange {
 public:
  ProfilerRange(const Timeline* timeline, const char* name) : is_open_(timeline != nullptr) {
    if (is_open_) nvtxRangePushA(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() {
    if (is_open_) nvtxRangePop();
  }

 private:
  bool is_open_;
};

}  // namespace ortmlx::cuda
