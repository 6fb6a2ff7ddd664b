#include "core/exit_guard.h"

#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "core/error.h"

namespace ortmlx {
namespace {

constexpr std::chrono::seconds kPatience(5);

std::atomic<int> holders = 0;
std::atomic<uint64_t> releases = 0;
std::atomic<bool> is_exiting = false;
thread_local bool exits_here = false;

void await_holders() {
  exits_here = true;
  if (is_exiting.exchange(true)) return;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (holders > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

ExitGuard::ExitGuard() {
  [[maybe_unused]] static const int first_handler = std::atexit(await_holders);
  ++holders;
  if (!is_exiting || exits_here) return;
  --holders;
  std::this_thread::sleep_for(2 * kPatience);
  fail("the process is exiting");
}

// The latest handler runs first, and libraries make their static objects on first use, so it is registered anew
// from time to time.
ExitGuard::~ExitGuard() {
  if (std::has_single_bit(++releases) && !is_exiting) std::atexit(await_holders);
  --holders;
}

}  // namespace ortmlx
