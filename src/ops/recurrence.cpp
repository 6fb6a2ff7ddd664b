// RNN, GRU and LSTM, as loops over time with the inputs of all steps projected at once.
#include <strings.h>

#include "fused/check.h"
#include "fused/pointwise.h"
#include "fused/product.h"
#include "fused/repeat.h"
#include "ops/registry.h"
#include "ops/slicing.h"

namespace ortmlx::ops {
namespace {

// The activations in the order of the attribute. Each takes its parameters from the front of the two lists.
std::vector<Lowering> read_activations(const Node& node, std::vector<std::string> names, int directions) {
  const size_t count = names.size();
  for (size_t i = 0; directions == 2 && i < count; ++i) names.push_back(names[i]);
  const auto given = node.find<std::vector<std::string>>("activations").value_or(names);
  if (given.size() < names.size()) reject("attribute 'activations' needs ", names.size(), " entries");
  std::array lists{std::pair("alpha", node.numbers("activation_alpha")),
                   std::pair("beta", node.numbers("activation_beta"))};
  std::vector<Lowering> activations;
  for (const std::string& spelled : std::span(given).first(names.size())) {
    static const std::map<std::string, int> kParameterCounts{
        {"Relu", 0},       {"Tanh", 0},        {"Sigmoid", 0},
        {"Affine", 2},     {"LeakyRelu", 1},   {"ThresholdedRelu", 1},
        {"ScaledTanh", 2}, {"HardSigmoid", 2}, {"Elu", 1},
        {"Softsign", 0},   {"Softplus", 0}};
    const auto known = std::ranges::find_if(
        kParameterCounts, [&](const auto& entry) { return strcasecmp(entry.first.c_str(), spelled.c_str()) == 0; });
    if (known == kParameterCounts.end()) reject("'", spelled, "' is not an activation");
    Node activation;
    for (auto& [key, values] : std::span(lists).first(known->second)) {
      if (values.empty()) continue;
      activation.attributes.emplace(key, values.front());
      values.erase(values.begin());
    }
    activations.push_back(lowering_of(known->first, activation));
  }
  return activations;
}

// One direction of a layer.
struct Cell {
  const Inputs& in;
  std::span<const Lowering> activations;
  std::optional<float> clip;
  array weights;  // Recurrent: [hidden, gates * hidden].
  Value bias, peepholes;
  bool variant;  // linear_before_reset or input_forget.

  array gate(const array& x, int first, int count = 1) const {
    const int hidden = weights.shape(0);
    return slice_axis(x, rank_of(x) - 1, first * hidden, (first + count) * hidden);
  }

  array activate(int which, const array& x, bool clips = true) const {
    const array bounded = clip && clips ? mx::clip(x, scalar_like(-*clip, x), scalar_like(*clip, x)) : x;
    return activations[which](in.with({bounded})).arrays[0];
  }

  Arrays plain(const array& x, const Arrays& states) const {
    return {activate(0, fused::product(states[0], weights) + x)};
  }

  Arrays gated(const array& x, const Arrays& states) const {
    const array& h = states[0];
    const array sums = fused::product(h, variant ? weights : gate(weights, 0, 2));
    const array update = activate(0, gate(sums, 0) + gate(x, 0));
    const array reset = activate(0, gate(sums, 1) + gate(x, 1));
    const array recalled =
        !variant ? fused::product(reset * h, gate(weights, 2)) : reset * (bias ? gate(sums, 2) + *bias : gate(sums, 2));
    return {(scalar_like(1, h) - update) * activate(1, recalled + gate(x, 2)) + update * h};
  }

  Arrays long_short(const array& x, const Arrays& states) const {
    const array sums = fused::product(states[0], weights) + x;
    const auto open = [&](int which, const array& memory) {
      return activate(0, peepholes ? gate(sums, which) + gate(*peepholes, which) * memory : gate(sums, which));
    };
    const array input = open(0, states[1]);
    const array forget = variant ? scalar_like(1, input) - input : open(2, states[1]);
    const array memory = forget * states[1] + input * activate(1, gate(sums, 3));
    return {open(1, memory) * activate(2, memory, /*clips=*/false), memory};
  }
};

class Layer {
 public:
  using Step = Arrays (Cell::*)(const array&, const Arrays&) const;

  Layer(const Node& node, Step step, int gates, const std::vector<std::string>& activations)
      : step_(step),
        gates_(gates),
        direction_(node.choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        is_batch_first_(node.flag("layout")),
        variant_(node.flag("linear_before_reset") || node.flag("input_forget")),
        clip_(node.find<float>("clip")),
        activations_(read_activations(node, activations, directions_)) {}

  Arrays operator()(const Inputs& in) const {
    std::vector<Arrays> results;
    results.reserve(directions_);
    for (int direction = 0; direction < directions_; ++direction) results.push_back(run(in, direction));
    Arrays outputs;
    for (size_t i = 0; i < results[0].size(); ++i) {
      Arrays parts;
      for (const Arrays& result : results) parts.push_back(mx::astype(result[i], in[0].dtype()));
      const array stacked = mx::stack(parts, -3);
      outputs.push_back(is_batch_first_ ? mx::moveaxis(stacked, -2, 0) : stacked);
    }
    return outputs;
  }

 private:
  // The outputs of all steps, then the last states.
  Arrays run(const Inputs& in, int direction) const {
    const auto time_first = [&](const array& x) {
      return is_batch_first_ ? mx::swapaxes(with_rank(x, 3, "a sequence or state"), 0, 1) : x;
    };
    const array x = widened(time_first(with_rank(in[0], 3, "X")));
    const int steps = x.shape(0);
    const int batch = x.shape(1);
    const int hidden = with_rank(in[2], 3, "R").shape(2);
    const int width = to_size(int64_t{gates_} * hidden);
    const auto own = [&](const array& all, Shape shape, std::string_view name) {
      shape.insert(shape.begin(), directions_);
      return widened(pick(with_shape(all, shape, name), 0, direction));
    };
    const size_t count = activations_.size() / directions_;
    Cell cell{in,      std::span(activations_).subspan(direction * count, count),
              clip_,   mx::transpose(own(in[2], {width, hidden}, "R")),
              {},      {},
              variant_};
    if (in.has(7)) cell.peepholes = own(in[7], {3 * hidden}, "P");

    array inputs = fused::product(x, mx::transpose(own(in[1], {width, x.shape(2)}, "W")));
    if (in.has(3)) {
      const array biases = own(in[3], {to_size(2LL * width)}, "B");
      array recurrent = cell.gate(biases, gates_, gates_);
      // There the reset gate scales the last recurrent bias.
      if (gates_ == 3 && variant_) {
        cell.bias = cell.gate(recurrent, 2);
        recurrent = pad_axis(cell.gate(recurrent, 0, 2), 0, 0, hidden, scalar_like(0, x));
      }
      inputs = inputs + (cell.gate(biases, 0, gates_) + recurrent);
    }
    Arrays states;
    for (size_t index = 5; index < (gates_ == 4 ? 7U : 6U); ++index) {
      states.push_back(in.has(index) ? own(time_first(in[index]), {batch, hidden}, "an initial state")
                                     : filled({batch, hidden}, 0, x.dtype()));
    }
    Value lengths;
    if (in.has(4))
      lengths = mx::expand_dims(
          fused::checked_positions(with_shape(in[4], {batch}, "sequence_lens"), steps + 1, in.node()), 1);

    const bool backwards = direction == 1 || direction_ == "reverse";
    const auto in_order = [&](const array& sequence) { return backwards ? mx::flip(sequence, 0) : sequence; };
    Arrays scanned{in_order(inputs)};
    if (lengths) scanned.push_back(in_order(positions(steps, 2) < *lengths));
    const size_t state_count = states.size();
    Arrays results = fused::repeat(steps, states, scanned, [&](const Arrays& formals) {
                       Arrays next = (cell.*step_)(formals[state_count], formals);
                       next.push_back(next[0]);
                       for (size_t i = 0; lengths && i < next.size(); ++i) {
                         next[i] = mx::where(formals.back(), next[i], i < state_count ? formals[i] : scalar_like(0, x));
                       }
                       return next;
                     }).value();
    for (size_t i = 0; lengths && i < state_count; ++i) {
      results[i] = mx::where(*lengths > integer(0), results[i], scalar_like(0, x));
    }
    results.back() = in_order(results.back());
    std::rotate(results.begin(), results.end() - 1, results.end());
    return results;
  }

  Step step_;
  int gates_;
  std::string direction_;
  int directions_;
  bool is_batch_first_, variant_;
  std::optional<float> clip_;
  std::vector<Lowering> activations_;
};

}  // namespace

void declare_recurrence(Registry& op) {
  op("RNN").opsets(7).build([](const Node& node) { return Layer(node, &Cell::plain, 1, {"Tanh"}); });
  op("GRU").opsets(7).build([](const Node& node) { return Layer(node, &Cell::gated, 3, {"Sigmoid", "Tanh"}); });
  op("LSTM").opsets(7).build(
      [](const Node& node) { return Layer(node, &Cell::long_short, 4, {"Sigmoid", "Tanh", "Tanh"}); });
}

}  // namespace ortmlx::ops
