// Runs a partition, or the body of a node within one, stage by stage.
#pragma once

#include "runtime/decoder.h"
#include "runtime/session.h"
#include "runtime/stages.h"

namespace ortmlx {

class GraphRunner {
 public:
  // Where an output of this shape is wanted, or a tensor without a type if anywhere will do.
  using Destination = std::function<HostTensor(size_t output, const Shape& shape)>;

  // The session must outlive the runner.
  GraphRunner(std::shared_ptr<const Graph> graph, Session& session, bool is_partition);

  const Graph& graph() const { return *graph_; }
  const std::vector<Stage>& stages() const { return stages_; }
  std::vector<KeySource> keys() const;  // Also those of its bodies.

  // Only caches and the outputs of the last segment are sent to their destinations, since those may be the memory of
  // inputs. Any number of threads may call this at once.
  HostValues run(HostValues inputs, const Threads& threads, const Destination& destination = nullptr) const;

 private:
  struct Run {
    HostValues& values;
    const Threads& threads;
    const Destination& destination;
    Background& background;
  };

  // Whether it can be traced as the body of a loop: in one piece, with shapes that no formal input steers.
  bool is_traceable(size_t formal_count) const;
  Arrays trace(const Arrays& inputs, Folder& folder) const;
  std::optional<HostValues> run_whole(const HostValues& inputs, const HostValues& captured, int64_t trips,
                                      const ops::LoopLowering& lowering, const Threads& threads) const;
  bool steers_shapes(ValueId input) const;

  // Brings the value to the host.
  const HostValue& read(HostValues& values, ValueId id) const;
  void run_step(const Member& step, HostValues& values, const Threads& threads) const;
  // These return false, having written no output, if the shapes do not suit.
  bool run_decoder(const Decoder& decoder, const Run& run, bool is_last) const;
  bool run_segment(const Segment& segment, const Session::Trace& trace, const Run& run, bool is_last) const;

  HostTensor& place_output(const Plan& plan, ValueId id, Type type, const Shape& shape, HostValues& values,
                           const Destination& destination) const;
  void bind_caches(const Segment& segment, const Plan& plan, HostValues& values, const Destination& destination,
                   std::span<Cache> caches) const;

  std::shared_ptr<const Graph> graph_;
  Session& session_;
  bool is_partition_;
  std::vector<Stage> stages_;
  std::unordered_map<ValueId, size_t> slots_;  // Of the values that exist on the host.
  std::unordered_map<ValueId, HostTensor> constants_;
  std::unordered_map<ValueId, size_t> output_numbers_;
  std::map<const Stage*, Decoder> decoders_;
  std::map<const Graph*, std::unique_ptr<GraphRunner>> bodies_;
};

}  // namespace ortmlx
