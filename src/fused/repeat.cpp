#include "fused/repeat.h"

#include "core/mlx_thread.h"
#include "tape/leaves.h"

namespace ortmlx::fused {
namespace {

using Values = NodeMap<array>;

// Cuts the body loose from the graph around it. Constants stay, so that kernels can prepare them as weights.
Tape outline(Arrays formals, Arrays results, Arrays& captured) {
  NodeSet inner;
  NodeSet outer;
  for (const array& formal : formals) inner.insert(formal.id());
  Values stand_ins;
  const auto capture = [&](Arrays& operands) {
    for (array& operand : operands) {
      if (!outer.contains(operand.id())) continue;
      const auto [entry, is_new] = stand_ins.try_emplace(operand.id(), placeholder(operand.shape(), type_of(operand)));
      if (is_new) {
        captured.push_back(operand);
        formals.push_back(entry->second);
      }
      operand = entry->second;
    }
  };
  const Tape whole({}, results);
  for (const array& node : whole.nodes()) {
    const auto reads = [&](const auto& set) {
      return std::ranges::any_of(node.inputs(), [&](const array& input) { return set.contains(input.id()); });
    };
    const bool is_inner = inner.contains(node.id()) || reads(inner);
    if (!is_inner && !is(node, "Placeholder") && !reads(outer)) continue;
    for (array& output : node.outputs()) {
      (is_inner ? inner : outer).insert(output.id());
      if (is_inner) capture(output.inputs());
    }
  }
  capture(results);
  return {std::move(formals), std::move(results)};
}

Arrays substitute(const Tape& body, const Arrays& arguments) {
  Values values;
  for (size_t i = 0; i < arguments.size(); ++i) values.emplace(body.inputs()[i].id(), arguments[i]);
  const auto replaced = [&](Arrays operands) {
    for (array& operand : operands) {
      if (const auto found = values.find(operand.id()); found != values.end()) operand = found->second;
    }
    return operands;
  };
  for (const array& node : body.nodes()) {
    if (node.inputs().empty()) continue;
    const Arrays outputs = node.outputs();
    const Arrays copies = reapply(node, replaced(node.inputs()), node.primitive().stream());
    for (size_t i = 0; i < outputs.size(); ++i) values.emplace(outputs[i].id(), copies[i]);
  }
  return replaced(body.outputs());
}

Arrays unrolled(const Repeat& loop, const Arrays& inputs) {
  Arrays arguments = inputs;
  std::vector<Arrays> slices(loop.body.outputs().size() - loop.states);
  for (int trip = 0; trip < loop.trips; ++trip) {
    for (size_t i = loop.states; i < loop.states + loop.scanned; ++i) arguments[i] = pick(inputs[i], 0, trip);
    const Arrays results = substitute(loop.body, arguments);
    std::copy_n(results.begin(), loop.states, arguments.begin());
    for (size_t i = 0; i < slices.size(); ++i) slices[i].push_back(results[loop.states + i]);
  }
  Arrays outputs(arguments.begin(), arguments.begin() + loop.states);
  for (const Arrays& parts : slices) outputs.push_back(mx::stack(parts, 0));
  return outputs;
}

}  // namespace

std::optional<Arrays> repeat(int trips, const Arrays& states, const Arrays& scanned,
                             const std::function<Arrays(const Arrays&)>& body) {
  Arrays inputs = states;
  Arrays formals;
  for (const array& state : states) formals.push_back(placeholder(state.shape(), type_of(state)));
  for (const array& x : scanned) {
    inputs.push_back(x);
    formals.push_back(placeholder({x.shape().begin() + 1, x.shape().end()}, type_of(x)));
  }
  const Arrays results = body(formals);
  std::vector<Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  Arrays without_trips = states;
  for (size_t i = 0; i < results.size(); ++i) {
    Shape& shape = shapes.emplace_back(results[i].shape());
    dtypes.push_back(results[i].dtype());
    if (i < states.size() && shape != states[i].shape()) return std::nullopt;
    if (i < states.size()) continue;
    shape.insert(shape.begin(), trips);
    without_trips.push_back(filled(shape, 0, dtypes.back()));
  }
  if (trips == 0) return without_trips;
  const auto loop = std::make_shared<Repeat>(trips, states.size(), scanned.size(), outline(formals, results, inputs));
  return trips == 1 ? unrolled(*loop, inputs) : array::make_arrays(std::move(shapes), dtypes, loop, inputs);
}

void unroll(Tape& tape) {
  Values written;
  tape.rewrite([&](const array& node) -> std::optional<array> {
    Repeat* loop = Repeat::of(node);
    if (loop == nullptr) return std::nullopt;
    if (!written.contains(node.id())) {
      unroll(loop->body);
      const Arrays outputs = node.outputs();
      const Arrays results = unrolled(*loop, node.inputs());
      for (size_t i = 0; i < outputs.size(); ++i) written.emplace(outputs[i].id(), results[i]);
    }
    return written.at(node.id());
  });
}

}  // namespace ortmlx::fused
