#include "runtime/layers.h"

#include <set>

namespace ortmlx {
namespace {

// The pasts of a segment, each with its present.
std::map<ValueId, ValueId> find_presents(const Segment& segment) {
  std::set<ValueId> inputs;
  for (const Segment::Input& input : segment.inputs) {
    if (!input.steers_shapes) inputs.insert(input.value);
  }
  const std::set outputs(std::from_range, segment.outputs);
  std::map<ValueId, ValueId> presents;
  for (const Member& member : segment.members) {
    const Node& node = *member.node;
    for (const auto [past, present] : member.op.declaration->extensions) {
      if (node.has_input(past) && node.has_output(present) && inputs.contains(node.inputs[past]) &&
          outputs.contains(node.outputs[present])) {
        presents.emplace(node.inputs[past], node.outputs[present]);
      }
    }
  }
  return presents;
}

bool is_alike(const Member* a, const Member* b) { return a->node->form() == b->node->form(); }

class Finder {
 public:
  Finder(const Graph& graph, const Segment& segment, std::map<ValueId, ValueId> presents)
      : graph_(graph), segment_(segment), presents_(std::move(presents)), facts_(graph.values.size()) {}

  std::optional<Layers> layers() && {
    if (!follow_pasts()) return std::nullopt;
    find_essentials();
    follow_length();
    if (std::ranges::any_of(segment_.outputs, [&](ValueId id) { return facts_[id].grows && !is_present(id); })) {
      return std::nullopt;
    }
    std::vector<std::vector<int>> wirings;
    for (auto& [member, layer] : meetings_) {
      Wiring wiring;
      if (!gather(*member, layer, wiring)) return std::nullopt;
      for (const ValueId present : layer.presents) {
        if (!wiring.numbers.contains(present)) return std::nullopt;
        wiring.text.push_back(wiring.numbers.at(present));
      }
      size_t index = 0;
      while (index < wirings.size() &&
             (wirings[index] != wiring.text ||
              !std::ranges::equal(found_.families[index].layers[0].members, layer.members, is_alike))) {
        ++index;
      }
      if (index == wirings.size()) {
        wirings.push_back(std::move(wiring.text));
        found_.families.emplace_back();
      }
      found_.families[index].layers.push_back(std::move(layer));
    }
    for (Family& family : found_.families) assign_roles(family);
    return std::move(found_);
  }

 private:
  struct Facts {
    const Member* maker = nullptr;
    ValueId past = kAbsent;     // Whose elements it is made from.
    bool is_essential = false;  // Its elements reach an output or a present other than through a layer.
    bool is_data = false;       // It is not known while planning.
    bool from_tokens = false;   // It is made from the elements of an essential input.
    bool is_hidden = false;     // It belongs to the states that flow from layer to layer.
    bool grows = false;         // It may depend on the length.
  };

  // What each member of a layer reads, in terms that are equal for layers that are wired alike.
  struct Wiring {
    std::vector<int> text;
    std::map<ValueId, int> numbers;
    size_t entered = 0;
  };

  bool is_present(ValueId id) const { return facts_[id].past != kAbsent && presents_.at(facts_[id].past) == id; }

  template <class Test>
  bool reads(const Member& member, Test test) const {
    return std::ranges::any_of(member.node->values_read(), [&](ValueId id) { return std::invoke(test, facts_[id]); });
  }

  // Returns whether each past meets one other, once.
  bool follow_pasts() {
    for (const auto [past, present] : presents_) facts_[past].past = facts_[present].past = past;
    std::set<ValueId> met;
    for (const Member& member : segment_.members) {
      std::vector<ValueId> pasts;
      for (const ValueId id : member.node->values_read()) {
        const ValueId past = member.op.declaration->reads_data ? facts_[id].past : kAbsent;
        if (past != kAbsent && !std::ranges::contains(pasts, past)) pasts.push_back(past);
      }
      Layer* layer = nullptr;
      if (pasts.size() > 1) {
        if (pasts.size() > 2 || !met.insert(pasts[0]).second || !met.insert(pasts[1]).second) return false;
        layer = &meetings_[&member];
        layer->pasts = {pasts[0], pasts[1]};
        layer->presents = {presents_.at(pasts[0]), presents_.at(pasts[1])};
      }
      for (const ValueId id : member.node->values_written()) {
        facts_[id].maker = &member;
        if (is_present(id)) continue;
        if (layer != nullptr) layer->results.push_back(id);
        else if (!pasts.empty()) facts_[id].past = pasts[0];
      }
    }
    return met.size() == presents_.size();
  }

  void find_essentials() {
    for (const ValueId id : segment_.outputs) facts_[id].is_essential = true;
    for (const Member& member : std::views::reverse(segment_.members)) {
      const auto is_essential = [&](ValueId id) { return facts_[id].is_essential; };
      if (!member.op.declaration->reads_data || meetings_.contains(&member) ||
          std::ranges::none_of(member.node->values_written(), is_essential)) {
        continue;
      }
      for (const ValueId id : member.node->values_read()) facts_[id].is_essential = true;
    }
  }

  // The pasts grow, and so may the inputs that only layers read, such as a mask. Hidden states do not.
  void follow_length() {
    for (const Segment::Input& input : segment_.inputs) {
      Facts& facts = facts_[input.value];
      facts.is_data = !input.steers_shapes;
      facts.grows = facts.past != kAbsent || !facts.is_essential;
      facts.from_tokens = facts.is_data && !facts.grows;
      facts.is_hidden = facts.from_tokens && is_float(graph_.values[input.value].type);
    }
    const auto is_matrix = [&](ValueId id) {
      return graph_.values[id].weight && graph_.values[id].weight->shape().size() > 1;
    };
    for (const Member& member : segment_.members) {
      const bool reads_data = member.op.declaration->reads_data;
      const bool from_tokens = reads_data && reads(member, &Facts::from_tokens);
      const bool is_meeting = meetings_.contains(&member);
      const bool is_hidden = is_meeting || (reads_data && reads(member, &Facts::is_hidden)) ||
                             (from_tokens && std::ranges::any_of(member.node->values_read(), is_matrix));
      bool grows = false;
      for (const ValueId id : member.node->values_written()) {
        Facts& facts = facts_[id];
        facts.is_data = reads_data && reads(member, &Facts::is_data);
        facts.from_tokens = from_tokens;
        facts.is_hidden = is_hidden;
        facts.grows = facts.past != kAbsent || (!is_hidden && reads(member, &Facts::grows));
        grows |= facts.grows;
      }
      if (is_meeting || !grows) found_.others.push_back(&member);
    }
  }

  // Adds `member` to the layer, after all that it needs of what grows. False if that is too much.
  bool gather(const Member& member, Layer& layer, Wiring& wiring) const {
    constexpr size_t kMostMembers = 512;
    enum Source : int8_t { kNothing = -1, kPastShape = -2, kOwnPast = -3, kInput = -4, kOperand = -5 };
    if (++wiring.entered > kMostMembers) return false;
    for (const ValueId id : member.node->values_read()) {
      const Member* maker = facts_[id].grows && !wiring.numbers.contains(id) ? facts_[id].maker : nullptr;
      if (maker != nullptr && (meetings_.contains(maker) || !gather(*maker, layer, wiring))) return false;
    }
    const auto note = [&](auto... terms) { (wiring.text.push_back(static_cast<int>(terms)), ...); };
    for (const ValueId id : member.node->inputs) {
      if (id == kAbsent) {
        note(kNothing);
      } else if (wiring.numbers.contains(id)) {
        note(wiring.numbers.at(id));
      } else if (presents_.contains(id) && !member.op.declaration->reads_data) {
        note(kPastShape);
      } else if (std::ranges::contains(layer.pasts, id)) {
        note(kOwnPast, id == layer.pasts[1]);
      } else if (facts_[id].grows) {
        note(kInput, id);
      } else {
        note(kOperand, facts_[id].is_data);
        layer.operands.push_back(id);
        wiring.numbers.emplace(id, wiring.numbers.size());
      }
    }
    for (const ValueId id : member.node->outputs) {
      note(id == kAbsent ? kNothing : wiring.numbers.emplace(id, wiring.numbers.size()).first->second);
    }
    layer.members.push_back(&member);
    return true;
  }

  void assign_roles(Family& family) const {
    for (const auto [index, id] : std::views::enumerate(family.layers[0].operands)) {
      const auto has_same = [&](const Layer& layer) { return layer.operands[index] == id; };
      if (!facts_[id].is_hidden && std::ranges::all_of(family.layers, has_same)) {
        family.roles.push_back(Family::Role::shared);
      } else {
        family.roles.push_back(facts_[id].is_data ? Family::Role::data : Family::Role::known);
      }
    }
  }

  const Graph& graph_;
  const Segment& segment_;
  std::map<ValueId, ValueId> presents_;
  std::vector<Facts> facts_;
  std::map<const Member*, Layer> meetings_;
  Layers found_;
};

}  // namespace

std::optional<Layers> find_layers(const Graph& graph, const Segment& segment) {
  std::map<ValueId, ValueId> presents = find_presents(segment);
  if (presents.empty() || !segment.keys.empty() || !segment.cache_owners.empty()) return std::nullopt;
  return Finder(graph, segment, std::move(presents)).layers();
}

}  // namespace ortmlx
