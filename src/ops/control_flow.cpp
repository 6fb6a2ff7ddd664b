// If, Loop, Scan and SequenceMap. A body is planned once for each of its signatures, like any other graph.
#include "fused/repeat.h"
#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// The slices that a body leaves in each trip for one output.
class ScanOutput {
 public:
  ScanOutput(const Graph& body, size_t index, int64_t axis = 0, bool backwards = false)
      : declared_(&body.values[body.outputs.at(index)]), axis_(axis), backwards_(backwards) {}

  void add(const HostValue& value) {
    const HostTensor& slice = as_tensor(value);
    slices_.push_back(slice.with_axis(to_axis(axis_, slice.rank() + 1)));
  }

  HostTensor stacked() {
    if (slices_.empty()) {
      Shape shape = declared_->shape.value_or(Shape{});
      shape.insert(shape.begin() + to_axis(axis_, static_cast<int>(shape.size()) + 1), 0);
      return HostTensor::allocate(carrier_of(declared_->type), shape);
    }
    if (backwards_) std::ranges::reverse(slices_);
    return concatenate(slices_, to_axis(axis_, slices_[0].rank()));
  }

 private:
  const ValueInfo* declared_;
  int64_t axis_;
  bool backwards_;
  Sequence slices_;
};

// Takes the scan outputs off the end of a body's results.
void collect(HostValues& results, std::vector<ScanOutput>& scans) {
  const size_t first = results.size() - scans.size();
  for (size_t i = 0; i < scans.size(); ++i) scans[i].add(results[first + i]);
  results.resize(first);
}

HostValues with_stacked(HostValues states, std::vector<ScanOutput>& scans) {
  for (ScanOutput& scan : scans) states.emplace_back(scan.stacked());
  return states;
}

// The trip number is one more state. The condition is none, since it must be seen to stay true.
LoopLowering counted_loop(int trips, const Shape& counter_shape) {
  return [=](const Arrays& inputs, const auto& body) {
    Arrays states = inputs;
    states[0] = filled(counter_shape, 0, mx::int64);
    bool stays_true = false;
    const auto results = fused::repeat(trips, states, {}, [&](Arrays formals) {
      formals.insert(formals.begin() + 1, filled(inputs[0].shape(), 1, mx::bool_));
      Arrays next = body(formals);
      stays_true = next[0].size() == 1 && scalar_value(next[0]).value_or(0) != 0;
      next[0] = formals[0] + scalar(1, mx::int64);
      return next;
    });
    return results && stays_true ? Arrays(results->begin() + 1, results->end()) : Arrays{};
  };
}

bool reads(const Graph& graph, ValueId value) {
  const auto holds = [&](const std::vector<ValueId>& values) { return std::ranges::contains(values, value); };
  return holds(graph.outputs) || std::ranges::any_of(graph.nodes, [&](const Node& node) {
           return holds(node.inputs) || holds(node.implicit_inputs);
         });
}

HostStep loop(const Node& node) {
  const Body body = node.get<Body>("body");
  return [body, counts = reads(*body, body->inputs.at(0))](const HostCall& in) {
    const auto limit = in.only_or<int64_t>(0, INT64_MAX);
    // The condition, then the carried values.
    HostValues states(in.inputs.begin() + std::min<size_t>(in.inputs.size(), 1), in.inputs.end());
    states.resize(std::max<size_t>(states.size(), 1));
    if (!in.has(1)) states[0] = HostTensor::of(Type::boolean, {}, std::array{true});
    const Shape shape = in.has(0) && in[0].rank() == 1 ? Shape{1} : Shape{};
    if (limit > 1 && limit <= std::min<int64_t>(in.max_loop_trips, INT32_MAX) && as_tensor(states[0]).only<bool>()) {
      const LoopLowering lowering = counted_loop(static_cast<int>(limit), counts ? shape : Shape{0});
      if (auto results = in.run_whole(states, limit, lowering)) return *results;
    }

    std::vector<ScanOutput> scans;
    for (size_t i = states.size(); i < body->outputs.size(); ++i) scans.emplace_back(*body, i);

    for (int64_t trip = 0; trip < limit && as_tensor(states.at(0)).only<bool>(); ++trip) {
      if (trip == in.max_loop_trips) reject("it has not ended after ", trip, " trips, the option max_loop_trips");
      states.insert(states.begin(), HostTensor::of(Type::i64, shape, std::array{trip}));
      states = in.run_body("body", std::move(states));
      collect(states, scans);
    }
    states.erase(states.begin());
    return with_stacked(std::move(states), scans);
  };
}

class Scan {
 public:
  explicit Scan(const Node& node)
      : body_(node.get<Body>("body")),
        scanned_(node.count("num_scan_inputs")),
        input_axes_(node.integers("scan_input_axes")),
        input_directions_(node.integers(node.opset < 9 ? "directions" : "scan_input_directions")),
        output_axes_(node.integers("scan_output_axes")),
        output_directions_(node.integers("scan_output_directions")) {
    if (scanned_ + (node.opset < 9 ? 1 : 0) > node.inputs.size()) reject("num_scan_inputs exceeds the inputs");
  }

  HostValues operator()(const HostCall& in) const { return run(in, in.inputs); }

  // Version 8 scans each item of a batch, as far as its own length.
  HostValues in_batches(const HostCall& in) const {
    const size_t state_count = in.inputs.size() - 1 - scanned_;
    const HostTensor& first = in[state_count + 1];
    if (first.rank() < 2 || first.shape[0] == 0) reject("a scanned input needs a batch and a sequence axis");
    const auto lengths = in.has(0) ? in[0].as<int64_t>() : std::vector<int64_t>(first.shape[0], first.shape[1]);
    std::vector<Sequence> items(body_->outputs.size());
    for (int item = 0; item < first.shape[0]; ++item) {
      const int64_t length = lengths.at(item);
      HostValues inputs;
      for (size_t i = 1; i < in.inputs.size(); ++i) {
        if (in[i].rank() == 0 || in[i].shape[0] != first.shape[0]) reject("the inputs differ in their batch size");
        const HostTensor own = in[i].slice(0, item, 1).without_axis(0);
        const bool is_scanned = i > state_count;
        if (is_scanned && (own.rank() == 0 || length < 0 || length > own.shape[0]))
          reject("length ", length, " is out of range");
        inputs.emplace_back(is_scanned ? own.slice(0, 0, static_cast<int>(length)) : own);
      }
      const HostValues results = run(in, inputs);
      for (size_t i = 0; i < results.size(); ++i) {
        const HostTensor& result = as_tensor(results[i]);
        items[i].push_back((i < state_count ? result : padded(result, first.shape[1])).with_axis(0));
      }
    }
    HostValues outputs;
    for (const Sequence& parts : items) outputs.emplace_back(concatenate(parts, 0));
    return outputs;
  }

 private:
  static int64_t entry(const std::vector<int64_t>& list, size_t index) { return index < list.size() ? list[index] : 0; }

  static HostTensor padded(const HostTensor& rows, int length) {
    Shape shape = rows.shape;
    shape[0] = length;
    HostTensor result = HostTensor::allocate(rows.type, shape);
    std::fill(std::copy_n(rows.data(), rows.size(), result.data()), result.data() + result.size(), std::byte{0});
    return result;
  }

  Arrays lower(int length, const Arrays& inputs, const std::function<Arrays(const Arrays&)>& body) const {
    const Arrays states(inputs.begin(), inputs.end() - static_cast<int>(scanned_));
    Arrays scanned;
    for (size_t i = 0; i < scanned_; ++i) {
      const array& input = inputs[states.size() + i];
      const array x = mx::moveaxis(input, to_axis(entry(input_axes_, i), input), 0);
      scanned.push_back(entry(input_directions_, i) != 0 ? mx::flip(x, 0) : x);
    }
    Arrays results = fused::repeat(length, states, scanned, body).value_or(Arrays{});
    for (size_t i = 0; states.size() + i < results.size(); ++i) {
      array& y = results[states.size() + i];
      y = mx::moveaxis(entry(output_directions_, i) != 0 ? mx::flip(y, 0) : y, 0, to_axis(entry(output_axes_, i), y));
    }
    return results;
  }

  HostValues run(const HostCall& in, const HostValues& inputs) const {
    const size_t state_count = inputs.size() - scanned_;
    const auto scanned = [&](size_t i) -> const HostTensor& { return as_tensor(inputs[state_count + i]); };
    const auto axis = [&](size_t i) { return to_axis(entry(input_axes_, i), scanned(i).rank()); };
    const int length = scanned(0).shape[axis(0)];
    for (size_t i = 1; i < scanned_; ++i) {
      const int other = scanned(i).shape[axis(i)];
      if (other != length) reject("the scanned inputs have the unequal lengths ", length, " and ", other);
    }
    if (length > 1) {
      if (auto results = in.run_whole(inputs, length, std::bind_front(&Scan::lower, this, length))) return *results;
    }
    std::vector<ScanOutput> scans;
    for (size_t i = 0; state_count + i < body_->outputs.size(); ++i) {
      scans.emplace_back(*body_, state_count + i, entry(output_axes_, i), entry(output_directions_, i) != 0);
    }
    HostValues states(inputs.begin(), inputs.begin() + state_count);
    for (int trip = 0; trip < length; ++trip) {
      for (size_t i = 0; i < scanned_; ++i) {
        const int position = entry(input_directions_, i) != 0 ? length - 1 - trip : trip;
        states.emplace_back(scanned(i).slice(axis(i), position, 1).without_axis(axis(i)));
      }
      states = in.run_body("body", std::move(states));
      collect(states, scans);
    }
    return with_stacked(std::move(states), scans);
  }

  Body body_;
  size_t scanned_;
  std::vector<int64_t> input_axes_, input_directions_, output_axes_, output_directions_;
};

HostStep sequence_map(const Node& node) {
  return [count = node.outputs.size()](const HostCall& in) {
    std::vector<Sequence> sequences(count);
    for (size_t item = 0; item < in.sequence(0).size(); ++item) {
      HostValues arguments = in.inputs;
      for (HostValue& argument : arguments) {
        if (std::holds_alternative<HostTensor>(argument)) continue;
        if (as_sequence(argument).size() != in.sequence(0).size()) reject("the sequences differ in length");
        argument = HostTensor(as_sequence(argument)[item]);
      }
      const HostValues results = in.run_body("body", std::move(arguments));
      for (size_t i = 0; i < count; ++i) sequences[i].push_back(as_tensor(results.at(i)));
    }
    HostValues outputs;
    for (Sequence& sequence : sequences) outputs.emplace_back(std::make_shared<const Sequence>(std::move(sequence)));
    return outputs;
  };
}

}  // namespace

void declare_control_flow(Registry& op) {
  op("If").host_step(
      [](const HostCall& in) { return in.run_body(in[0].only<bool>() ? "then_branch" : "else_branch", {}); });
  op("Loop").on_host(loop);
  op("Scan").opsets(8, 8).on_host([](const Node& node) { return std::bind_front(&Scan::in_batches, Scan(node)); });
  op("Scan").opsets(9).on_host([](const Node& node) { return Scan(node); });
  op("SequenceMap").on_host(sequence_map);
}

}  // namespace ortmlx::ops
