// What the graphs of one session share: the back end, and the plans made for it.
#pragma once

#include "core/host_value.h"
#include "runtime/options.h"
#include "runtime/plan_cache.h"
#include "runtime/segment.h"

namespace ortmlx {

class Session {
 public:
  using Arguments = std::span<const HostTensor* const>;
  using Log = std::function<void(const std::string&)>;

  // `log` is empty if nobody listens.
  Session(const Options& options, Log log);

  const Options& options() const { return options_; }

  // Finds or makes the plan for a segment's inputs. Any thread may call it.
  PlanPtr plan_for(const Graph& graph, const Segment& segment, Arguments arguments);

 private:
  PlanPtr make_plan(const Graph& graph, const Segment& segment, Arguments arguments);

  Options options_;
  Log log_;
  std::unique_ptr<Backend> backend_;
  PlanCache plans_;
  Folder folder_;
};

}  // namespace ortmlx
