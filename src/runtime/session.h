// What the graphs of one session share: the back end, and the plans made for it.
#pragma once

#include "core/mlx_thread.h"
#include "runtime/folder.h"
#include "runtime/options.h"
#include "runtime/plan_cache.h"
#include "runtime/signature.h"

namespace ortmlx {

class Session {
 public:
  using Arguments = std::span<const Argument>;
  using Trace = std::function<Arrays(const Arrays& arguments, Folder&, Origins*)>;
  using Log = std::function<void(const std::string&)>;

  // `log` is empty if nobody listens.
  Session(const Options& options, Log log);

  const Options& options() const { return options_; }
  const Backend& backend() const { return *backend_; }
  Timeline* timeline() const { return timeline_; }

  // Finds or makes a plan. `owner` tells apart the things that are traced. A plan that `feeds_host` runs there
  // if it is too small to be worth a trip to the GPU. Any thread may call it. If shapes grow steadily, as they do
  // from token to token, the next plan is made in the `background`, with a copy of `trace`.
  PlanPtr plan_for(const void* owner, Arguments arguments, bool feeds_host, const Trace& trace,
                   Background* background = nullptr);

  // Frees the plans and the working memory that no run is using.
  void release_memory() { plans_.clear(); }

 private:
  PlanPtr find_or_make_plan(const void* owner, Arguments arguments, bool feeds_host, const Trace& trace);
  PlanPtr make_plan(Arguments arguments, bool feeds_host, const Trace& trace);

  Options options_;
  Log log_;
  Timeline* timeline_;
  std::unique_ptr<Backend> backend_, host_backend_;
  PlanCache plans_;
  Growth growth_;
  Folder folder_;
};

}  // namespace ortmlx
