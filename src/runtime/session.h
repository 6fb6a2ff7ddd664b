// What the graphs of one session share: the back end, and the plans made for it.
#pragma once

#include "core/host_value.h"
#include "runtime/folder.h"
#include "runtime/options.h"
#include "runtime/plan_cache.h"

namespace ortmlx {

class Session {
 public:
  struct Argument {
    const HostTensor* tensor;
    bool steers_shapes;  // It is traced as a constant, and its elements are part of the signature.
  };
  using Arguments = std::span<const Argument>;
  using Trace = std::function<Arrays(const Arrays& arguments, Folder&)>;
  using Log = std::function<void(const std::string&)>;

  // `log` is empty if nobody listens.
  Session(const Options& options, Log log);

  const Options& options() const { return options_; }

  bool unrolls_loops() const { return backend_->unrolls_loops(); }

  // Finds or makes a plan. `owner` tells apart the things that are traced. Any thread may call it.
  PlanPtr plan_for(const void* owner, Arguments arguments, const Trace& trace);

 private:
  PlanPtr make_plan(Arguments arguments, const Trace& trace);

  Options options_;
  Log log_;
  std::unique_ptr<Backend> backend_;
  PlanCache plans_;
  Folder folder_;
};

}  // namespace ortmlx
