// Sequences and optionals, which exist only on the host and share their tensors' memory.
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

HostValues of(Sequence sequence) { return {std::make_shared<const Sequence>(std::move(sequence))}; }

// In [0, size), or up to the size itself for an insertion.
int64_t position_in(const Sequence& sequence, int64_t given, bool inserts = false) {
  const int64_t size = std::ssize(sequence);
  if (given < -size || given >= size + (inserts ? 1 : 0)) {
    reject("position ", given, " is out of range for a sequence of ", size);
  }
  return given < 0 ? given + size : given;
}

HostStep split_to_sequence(const Node& node) {
  return [given = node.integer("axis", 0), keep = node.flag("keepdims", true)](const HostCall& in) {
    const HostTensor& x = in[0];
    const int axis = to_axis(given, x.rank());
    const int64_t length = x.shape[axis];
    std::vector<int64_t> sizes;
    if (in.has(1) && in[1].rank() > 0) {
      sizes = in[1].as<int64_t>();
    } else {
      const auto step = in.only_or<int64_t>(1, 1);
      if (step < 1) reject("the size of a piece cannot be ", step);
      for (int64_t rest = length; rest > 0; rest -= step) sizes.push_back(std::min(step, rest));
    }
    Sequence pieces;
    int64_t start = 0;
    for (const int64_t size : sizes) {
      if (to_size(size) > length - start) break;
      const HostTensor piece = x.slice(axis, static_cast<int>(start), static_cast<int>(size));
      pieces.push_back(keep || in.has(1) ? piece : piece.without_axis(axis));
      start += size;
    }
    if (start != length || pieces.size() != sizes.size())
      reject("sizes ", bracketed(sizes), " do not add up to ", length);
    return of(std::move(pieces));
  };
}

HostStep concat_from_sequence(const Node& node) {
  return [given = node.get<int64_t>("axis"), stacks = node.flag("new_axis")](const HostCall& in) -> HostValues {
    Sequence parts = in.sequence(0);
    if (parts.empty()) reject("the sequence is empty");
    for (HostTensor& part : parts) {
      if (stacks) part = part.with_axis(to_axis(given, part.rank() + 1));
    }
    return {concatenate(parts, to_axis(given, parts[0].rank()))};
  };
}

}  // namespace

void declare_sequences(Registry& op) {
  op("SequenceEmpty").host_step([](const HostCall&) { return of({}); });
  op("SequenceConstruct").host_step([](const HostCall& in) {
    Sequence sequence;
    for (const HostValue& value : in.inputs) sequence.push_back(as_tensor(value));
    return of(std::move(sequence));
  });
  op("SequenceInsert").host_step([](const HostCall& in) {
    Sequence sequence = in.sequence(0);
    sequence.insert(sequence.begin() + position_in(sequence, in.only_or(2, std::ssize(sequence)), true), in[1]);
    return of(std::move(sequence));
  });
  op("SequenceErase").host_step([](const HostCall& in) {
    Sequence sequence = in.sequence(0);
    sequence.erase(sequence.begin() + position_in(sequence, in.only_or<int64_t>(1, -1)));
    return of(std::move(sequence));
  });
  op("SequenceAt").host_step([](const HostCall& in) -> HostValues {
    return {in.sequence(0)[position_in(in.sequence(0), in[1].only<int64_t>())]};
  });
  op("SequenceLength").host_step([](const HostCall& in) -> HostValues {
    return {HostTensor::of(Type::i64, {}, std::array{in.sequence(0).size()})};
  });
  op("SplitToSequence").on_host(split_to_sequence);
  op("ConcatFromSequence").on_host(concat_from_sequence);

  op("Optional").host_step([](const HostCall& in) { return in.has(0) ? in.inputs : HostValues(1); });
  op("OptionalHasElement").host_step([](const HostCall& in) -> HostValues {
    return {HostTensor::of(Type::boolean, {}, std::array{in.has(0)})};
  });
  op("OptionalGetElement").host_step([](const HostCall& in) {
    if (!in.has(0)) reject("the optional is empty");
    return in.inputs;
  });
}

}  // namespace ortmlx::ops
