#include "runtime/decoder.h"

#include <set>

#include "core/cache.h"
#include "passes/passes.h"

namespace ortmlx {
namespace {

using Role = Family::Role;

// Each family has this many values for its terms. Those that it does not need are empty.
constexpr size_t kMostTerms = 6;

// The inputs of what stands for a layer. The terms follow, then the operands that are not shared.
enum CallInput : uint8_t { kPastKeys, kPastValues, kCallLastRows, kCallTotal, kCallNumber, kCallTerms };

// Its inputs are the pasts, the operands, and then whatever else it reads. Its outputs start with the presents.
Segment segment_of(const Layer& layer) {
  Segment segment;
  std::set<ValueId> seen;
  const auto add_inputs = [&](const auto& values) {
    for (const ValueId id : values) {
      if (seen.insert(id).second) segment.inputs.push_back({id, false});
    }
  };
  add_inputs(layer.pasts);
  add_inputs(layer.operands);
  for (const Member* member : layer.members) {
    segment.members.push_back(*member);
    add_inputs(member->node->values_read());
    seen.insert_range(member->node->values_written());
  }
  segment.outputs.append_range(layer.presents);
  segment.outputs.append_range(layer.results);
  return segment;
}

// Small constants stay so, since they may steer shapes or be taken into a fused operation.
array formal_for(const array& operand, Role role) {
  constexpr size_t kLargestCompared = 64;
  if (role == Role::data || operand.size() > kLargestCompared) return placeholder(operand.shape(), type_of(operand));
  Folder().fold(operand);
  return constant(weight_of(operand));
}

}  // namespace

Decoder::Decoder(const Graph& graph, const Segment& segment, Layers layers)
    : graph_{.values = graph.values, .nodes = {}, .inputs = {}, .outputs = {}},
      first_added_(static_cast<ValueId>(graph.values.size())),
      families_(std::move(layers.families)) {
  graph_.values.resize(graph.values.size() + kFirstTerm + kMostTerms * families_.size());
  std::map<const Member*, Member> calls;
  for (size_t family = 0; family < families_.size(); ++family) {
    first_layers_.push_back(segment_of(families_[family].layers[0]));
    for (const Layer& layer : families_[family].layers) {
      calls.emplace(layer.members.back(), call(family, layer));
      pasts_.append_range(layer.pasts);
    }
  }
  std::set<ValueId> given;
  std::set<ValueId> steering;
  for (const Segment::Input& input : segment.inputs) {
    given.insert(input.value);
    if (input.steers_shapes) steering.insert(input.value);
  }

  std::vector<Member> members;
  members.reserve(segment.members.size() + 1);
  for (const Member* member : layers.others) members.push_back(calls.contains(member) ? calls.at(member) : *member);
  std::set with_number = steering;
  with_number.insert(first_added_ + kNumber);
  body_ = Segment::computing(segment.outputs, graph_, std::move(members), with_number);

  std::vector<ValueId> passed;
  for (const Segment::Input& input : body_.inputs) {
    if (!given.contains(input.value)) passed.push_back(input.value);
  }
  members = segment.members;
  members.push_back(probe());
  prelude_ = Segment::computing(passed, graph_, std::move(members), steering);
}

Arrays Decoder::trace(const Segment& part, const Arrays& arguments, Folder& folder, Origins* origins) const {
  try {
    return part.trace(graph_, arguments, folder, origins);
  } catch (const std::invalid_argument&) {
    return {};  // If the fault is the caller's, the whole segment will report it.
  }
}

Member Decoder::stand_in(const Member& member, Node node, ops::Lowering lowering) {
  static const ops::Declaration kPlain;
  node.name = member.node->name;
  Member result = member;
  result.node = &stand_ins_.emplace_back(std::move(node));
  result.op = {&kPlain, std::move(lowering), nullptr};
  return result;
}

Member Decoder::probe() {
  Node node;
  for (const Segment& layer : first_layers_) {
    for (const Segment::Input& input : layer.inputs) node.inputs.push_back(input.value);
  }
  node.outputs.append_range(std::views::iota(first_added_, static_cast<ValueId>(graph_.values.size())));
  return stand_in(first_layers_[0].members.back(), std::move(node), std::bind_front(&Decoder::lower_probe, this));
}

Member Decoder::call(size_t family, const Layer& layer) {
  static const ops::CachePorts kPorts{{kPastKeys, kPastValues}, {0, 1}, kCallLastRows, kCallTotal, nullptr};
  Node node;
  node.inputs.append_range(layer.pasts);
  for (const Added added : {kLastRows, kTotal, kNumber}) node.inputs.push_back(first_added_ + added);
  for (size_t i = 0; i < kMostTerms; ++i) {
    node.inputs.push_back(first_added_ + static_cast<ValueId>(kFirstTerm + kMostTerms * family + i));
  }
  for (const auto [operand, role] : std::views::zip(layer.operands, families_[family].roles)) {
    if (role != Role::shared) node.inputs.push_back(operand);
  }
  node.outputs.append_range(layer.presents);
  node.outputs.append_range(layer.results);
  Member member = stand_in(*layer.members.back(), std::move(node), [this, family](const ops::Inputs& in) {
    const auto edition = editions_.find(in.integer(kCallNumber));
    if (edition == editions_.end()) reject("its stencil is gone");
    const Stencil& stencil = edition->second.stencils[family];
    const Arrays inputs = in.all();
    Arrays arguments{in.caches(), in[kCallLastRows]};
    arguments.append_range(std::span(inputs).subspan(kCallTerms + kMostTerms));
    arguments.append_range(std::span(inputs).subspan(kCallTerms, stencil.formals.size() - arguments.size()));
    return stencil.applied(arguments);
  });
  member.caches = &kPorts;
  return member;
}

Arrays Decoder::lower_probe(const ops::Inputs& in) {
  const Arrays inputs = in.all();
  const int batch = inputs[0].shape(0);
  Arrays results(kFirstTerm, ops::integer(0));
  std::vector<Stencil> stencils;
  std::set<int> added;
  for (auto first = inputs.begin(); const Segment& layer : first_layers_) {
    const auto last = first + std::ssize(layer.inputs);
    Arrays terms;
    stencils.push_back(cut_stencil(stencils.size(), {std::exchange(first, last), last}, terms));
    if (terms.size() > kMostTerms) reject("a layer has too many terms");
    terms.resize(kMostTerms, filled({0}, 0, mx::uint8));
    results.append_range(terms);
    added.insert(stencils.back().results[0].shape(2));
  }
  if (added.size() > 1) reject("the layers add different numbers of rows");
  const int total = inputs[0].shape(2) + *added.begin();
  results[kNumber] = ops::integer(number_of(std::move(stencils)));
  results[kLastRows] = filled({batch}, total - 1, mx::int32);
  results[kTotal] = ops::integer(total);
  return results;
}

Stencil Decoder::cut_stencil(size_t family, Arrays inputs, Arrays& terms) const {
  const Arrays pasts{inputs[0], inputs[1]};
  Stencil stencil{{placeholder({2, sizeof(Cache)}, Type::u8), placeholder({pasts[0].shape(0)}, Type::i32)}, {}};
  for (const auto& [input, role] : std::views::zip(std::views::drop(inputs, 2), families_[family].roles)) {
    if (role != Role::shared) input = stencil.formals.emplace_back(formal_for(input, role));
  }
  Folder folder;
  Tape tape(pasts, first_layers_[family].trace(graph_, inputs, folder, nullptr));
  folder.fold(tape);
  passes::fuse_attention(tape);
  const auto results = passes::attend_by_reference(tape, stencil.formals[0], stencil.formals[1]);
  if (!results) reject("a layer is not attention over its presents");
  stencil.results = *results;
  terms = stencil.cut_out_terms(pasts);
  return stencil;
}

int64_t Decoder::number_of(std::vector<Stencil> stencils) {
  constexpr size_t kMostEditions = 256;
  Arrays all;
  for (const Stencil& stencil : stencils) {
    all.append_range(stencil.formals);
    all.append_range(stencil.results);
  }
  Recipe recipe(all);
  for (const auto& [number, edition] : editions_) {
    if (edition.recipe == recipe) return number;
  }
  const int64_t number = editions_.empty() ? 0 : editions_.rbegin()->first + 1;
  editions_.emplace(number, Edition{std::move(recipe), std::move(stencils)});
  if (editions_.size() > kMostEditions) editions_.erase(editions_.begin());
  return number;
}

}  // namespace ortmlx
