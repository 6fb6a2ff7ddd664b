#include "backend/cuda/executable.h"

#include "backend/cuda/range.h"

namespace ortmlx::cuda {
namespace {

constexpr size_t kGraphBytesPerStep = 8192;

}  // namespace

CudaExecutable::CudaExecutable(steps::Schedule schedule, bool recordable, const Gpu& gpu,
                               ContextPool<Context>& contexts)
    : schedule_(std::move(schedule)),
      layouts_{Layout(schedule_, false), Layout(schedule_, true)},
      recordable_(recordable),
      gpu_(gpu),
      contexts_(contexts) {}

size_t CudaExecutable::own_bytes() const {
  return schedule_.own_bytes() + (recordable_ ? schedule_.calls() * kGraphBytesPerStep : 0);
}

void CudaExecutable::run(const Invocation& invocation) const {
  const CurrentDevice device(gpu_.id);
  const auto context = contexts_.acquire(gpu_);
  const Layout& layout = layout_for(invocation);
  // On a timeline, each phase waits for its own work.
  const auto phase = [&](const char* category, const char* name, const auto& work) {
    const Span span(invocation.timeline, category, name);
    const ProfilerRange range(invocation.timeline, name);
    work();
    if (invocation.timeline != nullptr) context->drain();
  };
  try {
    context->reserve(layout);
    phase("copy", "to the GPU", [&] { context->send(layout, invocation); });
    phase("kernels", "kernels", [&] { launch(*context, invocation); });
    phase("copy", "from the GPU", [&] { context->receive(layout, invocation); });
  } catch (...) {
    context->drain();
    throw;
  }
  schedule_.throw_if_failed(*context->fault());
}

void CudaExecutable::enqueue(const Context& context, Queue& queue, const Invocation& invocation, bool tunes) const {
  const Layout& layout = layout_for(invocation);
  const std::vector<void*> bases = context.bases(layout);
  const Frame frame{
      {invocation.threads, context.fault(), queue.is_recording() ? nullptr : invocation.timeline}, queue, tunes};
  context.enqueue_before(layout, queue);
  for (const steps::Step& step : schedule_.steps) step.run(bases, frame);
  context.enqueue_after(layout, queue);
}

void CudaExecutable::launch(const Context& context, const Invocation& invocation) const {
  const uint64_t run = ++runs_;
  const bool tunes = run == kTuningRun && !gpu_.settings.deterministic;
  Queue queue = context.queue();
  if (!recordable_ || run < kRecordingRun || tunes) {
    enqueue(context, queue, invocation, tunes);
    if (tunes) is_tuned_ = true;
    return;
  }
  std::unique_lock lock(mutex_);
  Recording& recording = recordings_[{&context, invocation.has_device_tensors}];
  lock.unlock();
  if (const bool is_tuned = is_tuned_; recording.version != context.version() || recording.is_tuned != is_tuned) {
    const Span span(invocation.timeline, "plan", "record");
    recording = {queue.record([&](Queue& recorder) { enqueue(context, recorder, invocation, false); }),
                 context.version(), is_tuned};
  }
  check(cudaGraphLaunch(recording.graph.get(), queue.stream()));
}

}  // namespace ortmlx::cuda
