// The kernel that ONNX Runtime calls to run one partition.
#pragma once

#include "ort/api.h"
#include "runtime/partition_runner.h"

namespace ortmlx::ort {

class FusedNode : public OrtNodeComputeInfo {
 public:
  FusedNode(Graph graph, std::shared_ptr<Session> session);

 private:
  PartitionRunner runner_;
};

}  // namespace ortmlx::ort
