// Keeps other threads out of MLX and CUDA while the process destroys their static objects.
#pragma once

namespace ortmlx {

// Held while a thread plans or runs. An exit waits for the holders. A thread that comes later waits for the
// process to end, and fails if it does not, since something that exits may be waiting for that thread.
class ExitGuard {
 public:
  ExitGuard();
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;
  ~ExitGuard();
};

}  // namespace ortmlx
