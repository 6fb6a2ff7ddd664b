// The kernel that ONNX Runtime calls for one partition.
#pragma once

#include "ort/api.h"
#include "runtime/graph_runner.h"

namespace ortmlx::ort {

class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode(std::string name, Graph graph, std::shared_ptr<Session> session);

  const GraphRunner& runner() const { return runner_; }

 private:
  void compute_or_retry(Ort::KernelContext context) const;
  void compute(Ort::KernelContext context) const;

  std::string name_;
  std::shared_ptr<Session> session_;
  GraphRunner runner_;
};

}  // namespace ortmlx::ort
