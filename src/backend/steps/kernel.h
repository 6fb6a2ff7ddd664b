// A job made ready to run on some device.
#pragma once

#include <functional>

#include "backend/steps/jobs.h"
#include "core/threads.h"

namespace ortmlx {
class Timeline;
}

namespace ortmlx::steps {

// What a kernel may use besides its operands. A back end can derive from it to pass more.
struct Frame {
  const Threads& threads;
  Fault* fault;
  Timeline* timeline = nullptr;  // Null also while steps are only being recorded.
};

using Kernel = std::function<void(const Operands&, const Frame&)>;

}  // namespace ortmlx::steps
