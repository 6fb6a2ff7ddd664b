// Runs one partition of a model: finds or makes the plan for each segment, and runs it.
#pragma once

#include "runtime/options.h"
#include "runtime/plan_cache.h"
#include "runtime/segment.h"

namespace ortmlx {

// What the partitions of one session share.
struct Session {
  explicit Session(const Options& options);

  std::unique_ptr<Backend> backend;
  PlanCache plans;
  Folder folder;
  std::function<void(const std::string&)> log;  // Empty unless someone listens.
};

// A row-major tensor in host memory.
struct HostTensor {
  mx::SmallVector<int64_t> shape;
  const void* data = nullptr;
};

// The caller's side of a run.
class Caller : public Threads {
 public:
  virtual HostTensor input(size_t index) const = 0;
  virtual void* allocate_output(size_t index, std::span<const int64_t> shape) const = 0;
};

class PartitionRunner {
 public:
  PartitionRunner(Graph graph, std::shared_ptr<Session> session);

  // Any number of threads may call this at once.
  void run(const Caller& caller) const;

 private:
  using Arguments = std::span<const HostTensor* const>;

  PlanPtr plan_for(const Segment& segment, Arguments arguments) const;
  PlanPtr make_plan(const Segment& segment, Arguments arguments) const;

  Graph graph_;
  std::vector<Segment> segments_;
  std::shared_ptr<Session> session_;
  std::unordered_map<ValueId, size_t> slots_;  // The graph's inputs, its outputs, then values between segments.
};

}  // namespace ortmlx
