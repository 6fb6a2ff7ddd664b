// The execution provider of one session: claims nodes and compiles partitions.
#pragma once

#include <exception>

#include "graph/graph.h"
#include "ort/api.h"
#include "runtime/graph_runner.h"

namespace ortmlx::ort {

class Provider : public OrtEp {
 public:
  Provider(const SessionEntries& entries, bool has_gpu_memory, const OrtLogger* logger);

 private:
  void claim(Ort::ConstGraph source, OrtEpGraphSupportInfo* support);
  void check_warm_up(Ort::ConstGraph model);
  void decline(const Node& node, const std::string& reason, const std::string& remedy) const;
  void report(const std::string& name, const GraphRunner& runner) const;
  bool accepts(const Graph& graph, const Node& node) const;
  void compile(const OrtGraph** graphs, const OrtNode** fused_nodes, std::span<OrtNodeComputeInfo*> kernels) const;

  Ort::Logger logger_;
  std::shared_ptr<Session> session_;
  // Python turns an error from any step before Compile into a quiet run on the CPU provider, so a bad
  // option or an unusable device waits here until then.
  std::exception_ptr setup_error_;
};

}  // namespace ortmlx::ort
