// The kernel that ONNX Runtime calls for one partition.
#pragma once

#include "ort/api.h"
#include "runtime/graph_runner.h"

namespace ortmlx::ort {

class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode(Graph graph, std::shared_ptr<Session> session);

 private:
  void compute(Ort::KernelContext context) const;

  std::shared_ptr<Session> session_;
  GraphRunner runner_;
};

}  // namespace ortmlx::ort
