// Collects the buffers and steps of a schedule.
#pragma once

#include "backend/steps/arena.h"
#include "backend/steps/target.h"

namespace ortmlx::steps {

class Builder {
 public:
  Builder(const Tape& tape, Target& target, std::shared_ptr<Checks> checks);

  Target& target() const { return target_; }

  const View& view(const array& node) const { return views_.at(node.id()); }
  // An absent view for an absent node.
  View view(const std::optional<array>& node) const { return node ? view(*node) : View{}; }
  void bind(const array& node, View view) { views_.insert_or_assign(node.id(), std::move(view)); }
  bool is_output(const array& node) const;

  View allocate(Type type, Shape shape, const Axes& order = {});
  View constant(WeightPtr weight);
  bool is_constant(const View& view) const { return buffers_[view.buffer].weight != nullptr; }

  // Whether `view` is absent, or a weight or an input that was there before the latest step began.
  bool is_settled(const View& view) const {
    return !view || (buffers_[view.buffer].base != Address::kArena && !schedule_.steps.empty());
  }

  // Lets `result` take the memory of `input` if the step that writes one is the last to read the other.
  void offer_donor(const View& result, const View& input);

  // The kernel receives the address of each view's first element.
  void emit(const std::vector<View>& operands, Kernel kernel);

  // Copies and converts.
  void copy(const View& to, const View& from);

  // Copies `from` to `starts` within `to`, and the single element of `fill` around it.
  void copy_padded(View to, const View& from, const Shape& starts, const View& fill);

  // Part of a new buffer: `from`, laid out with the strides and offset of `to`.
  struct Piece {
    View to, from;
  };

  // A new buffer, dense in the type and shape of `whole`, filled from pieces of one other buffer. For a
  // weight this happens now and once for the whole model.
  View assemble(View whole, std::vector<Piece> pieces);

  // `view` itself if it is dense in this type and order, else such a copy. Absent stays absent.
  View dense(const View& view, Type type, const Axes& order = {});

  // The same, but only the last axis need be contiguous, and the other strides multiples of `alignment`.
  View with_contiguous_rows(const View& view, Type type, int alignment = 1);

  // Returns the number by which kernels report that `check` failed.
  uint64_t add_check(const fused::Check& check);

  const std::shared_ptr<Checks>& checks() const { return schedule_.checks; }

  // Notes that a step runs another schedule.
  void count_nested(const Schedule& body, int trips);

  // Puts the steps since the last call on the timeline, under the ONNX nodes that `node` stands for.
  void name_steps(const array& node, const Origins& origins);

  Schedule finish() &&;

 private:
  struct Buffer {
    int base;
    WeightPtr weight;
  };
  struct Operand {
    int buffer;
    intptr_t offset;
  };

  int add_buffer(int base, size_t arena_bytes, WeightPtr weight = nullptr);
  WeightPtr assemble_weight(Weight& source, const View& whole, const std::vector<Piece>& pieces) const;
  void write_output(const array& output, int base);

  const Tape& tape_;
  Target& target_;
  StableNodeMap<View> views_;
  NodeSet outputs_;
  std::vector<Buffer> buffers_;
  std::vector<Allocation> allocations_;         // One for each buffer.
  std::vector<std::vector<Operand>> operands_;  // One list for each step.
  Schedule schedule_;
  size_t named_steps_ = 0;
};

// The job that copies and converts `from` to `to`.
ElementwiseJob copy_job(const View& to, const View& from);

}  // namespace ortmlx::steps
