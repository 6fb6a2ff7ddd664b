// Spreading a kernel over threads, and choosing among its builds for different instruction sets.
#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/cpu/kernels/kernels.h"

namespace ortmlx::cpu {

enum class InstructionSet : uint8_t { baseline, avx2, avx512 };

// The best that this processor has, unless the environment variable ORTMLX_CPU_ISA names a lesser one.
InstructionSet instruction_set();

// The most tasks worth making of one loop.
int64_t max_tasks();

// Memory of the calling thread, valid until its next call. It only grows, so steady runs allocate nothing.
float* thread_scratch(size_t count);

// Records a failed check. Several threads may find one at once.
void report(const steps::Fault& found, steps::Fault& fault);

// Promises that the iterations of the next loop do not depend on each other.
#ifdef __clang__
#define ORTMLX_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define ORTMLX_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Calls body(first, last) for ranges that cover [0, count). `cycles` estimates the work for one index.
template <class Body>
void parallel_for(const Threads& threads, int64_t count, double cycles, const Body& body) {
  constexpr double kCyclesPerTask = 12000;
  const auto affordable = static_cast<int64_t>(static_cast<double>(count) * cycles / kCyclesPerTask);
  int64_t tasks = std::min({count, affordable, max_tasks()});
  if (tasks < 2) return body(0, count);
  if (tasks < count) tasks -= tasks % 2;
  struct Share {
    const Body& body;
    int64_t count, tasks;
  } share{body, count, tasks};
  const auto task = [](void* context, size_t index) {
    const auto& [work, total, parts] = *static_cast<Share*>(context);
    const auto i = static_cast<int64_t>(index);
    work(total * i / parts, total * (i + 1) / parts);
  };
  threads.run(tasks, task, &share);
}

template <class Function>
Function choose(Function baseline, std::type_identity_t<Function> avx2, std::type_identity_t<Function> avx512) {
  if (instruction_set() >= InstructionSet::avx512 && avx512 != nullptr) return avx512;
  return instruction_set() >= InstructionSet::avx2 && avx2 != nullptr ? avx2 : baseline;
}

// Highway's own dispatch needs its library; this needs only its headers.
#define ORTMLX_DISPATCH(function) \
  choose(&HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function))

// A kernel that calls `run` with its own copy of the job.
template <class Job>
steps::Kernel bind_job(void (*run)(const Job&, const steps::Operands&, const steps::Frame&), const Job& job) {
  return [run, job](const steps::Operands& operands, const steps::Frame& frame) { run(job, operands, frame); };
}

}  // namespace ortmlx::cpu
