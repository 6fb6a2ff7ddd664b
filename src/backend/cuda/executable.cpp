#include "backend/cuda/executable.h"

namespace ortmlx::cuda {
namespace {

// Recording costs about as much as two runs, and tuning as much as hundreds.
constexpr uint64_t kRecordingRun = 3;
constexpr uint64_t kTuningRun = 32;

constexpr size_t kGraphBytesPerStep = 8192;

}  // namespace

CudaExecutable::CudaExecutable(steps::Schedule schedule, bool recordable, const Gpu& gpu,
                               ContextPool<Context>& contexts)
    : schedule_(std::move(schedule)), layout_(schedule_), recordable_(recordable), gpu_(gpu), contexts_(contexts) {}

size_t CudaExecutable::own_bytes() const {
  return schedule_.own_bytes() + (recordable_ ? schedule_.calls() * kGraphBytesPerStep : 0);
}

void CudaExecutable::run(const Invocation& invocation) const {
  const CurrentDevice device(gpu_.id);
  const auto context = contexts_.acquire(gpu_);
  try {
    context->reserve(layout_);
    context->send(layout_, invocation);
    launch(*context, invocation.threads);
    context->receive(layout_, invocation);
  } catch (...) {
    context->drain();
    throw;
  }
  schedule_.throw_if_failed(*context->fault());
}

void CudaExecutable::enqueue(const Context& context, Queue& queue, const Threads& threads, bool tunes) const {
  const std::vector<void*> bases = context.bases(layout_);
  const Frame frame{{threads, context.fault()}, queue, tunes};
  context.enqueue_before(layout_, queue);
  for (const steps::Step& step : schedule_.steps) step.run(bases, frame);
  context.enqueue_after(layout_, queue);
}

void CudaExecutable::launch(const Context& context, const Threads& threads) const {
  const uint64_t run = ++runs_;
  Queue queue = context.queue();
  if (!recordable_ || run < kRecordingRun || run == kTuningRun) {
    enqueue(context, queue, threads, run == kTuningRun);
    if (run == kTuningRun) is_tuned_ = true;
    return;
  }
  std::unique_lock lock(mutex_);
  Recording& recording = recordings_[&context];
  lock.unlock();
  if (const bool is_tuned = is_tuned_; recording.version != context.version() || recording.is_tuned != is_tuned) {
    recording = {queue.record([&](Queue& recorder) { enqueue(context, recorder, threads, false); }), context.version(),
                 is_tuned};
  }
  check(cudaGraphLaunch(recording.graph.get(), queue.stream()));
}

}  // namespace ortmlx::cuda
