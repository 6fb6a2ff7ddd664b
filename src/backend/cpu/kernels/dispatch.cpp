#include "backend/cpu/kernels/dispatch.h"

#include <cstdlib>
#include <mutex>
#include <string_view>
#include <thread>

#include "core/bytes.h"

namespace ortmlx::cpu {
namespace {

InstructionSet detect() {
#ifdef __x86_64__
  const char* variable = std::getenv("ORTMLX_CPU_ISA");
  const std::string_view limit = variable == nullptr ? "" : variable;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2") &&
                    __builtin_cpu_supports("aes") && __builtin_cpu_supports("pclmul");
  const bool avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd");
  if (avx2 && limit != "baseline") return avx512 && limit != "avx2" ? InstructionSet::avx512 : InstructionSet::avx2;
#endif
  return InstructionSet::baseline;
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet best = detect();
  return best;
}

int64_t max_tasks() {
  static const int64_t tasks = int64_t{8} * std::max(std::thread::hardware_concurrency(), 1U);
  return tasks;
}

void report(const steps::Fault& found, steps::Fault& fault) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (fault.check < 0) fault = found;
}

float* thread_scratch(size_t count) {
  thread_local Bytes memory;
  thread_local size_t capacity = 0;
  if (count > capacity) {
    memory = allocate_bytes(count * sizeof(float));
    capacity = count;
  }
  return reinterpret_cast<float*>(memory.get());
}

}  // namespace ortmlx::cpu
