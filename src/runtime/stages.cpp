#include "runtime/stages.h"

#include <set>

#include "runtime/caches.h"

namespace ortmlx {
namespace {

// The nodes that compute the lengths of caches.
std::vector<bool> find_prelude(const Graph& graph, const std::vector<bool>& cache_owners) {
  std::vector<bool> is_needed(graph.values.size());
  std::vector<bool> prelude(graph.nodes.size());
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    const Node& node = graph.nodes[index];
    prelude[index] = std::ranges::any_of(node.outputs, [&](ValueId id) { return id != kAbsent && is_needed[id]; });
    if (prelude[index]) {
      for (const ValueId id : node.values_read()) is_needed[id] = true;
    }
    if (cache_owners[index]) {
      const ops::CachePorts& ports = ops::declaration_for(node).cache_ports.value();
      for (const size_t length : {ports.last_rows, ports.total_length}) is_needed[node.inputs.at(length)] = true;
    }
  }
  return prelude;
}

class Cutter {
 public:
  Cutter(const Graph& graph, const std::vector<bool>& cache_owners) : graph_(graph), origins_(graph.values.size()) {
    for (size_t id = 0; id < origins_.size(); ++id) {
      if (graph.values[id].weight) origins_[id].source = Source::constants;
    }
    // The lengths come from a mask that grows with every token, so they get the first stage to themselves.
    const std::vector<bool> prelude = find_prelude(graph, cache_owners);
    const bool has_prelude = std::ranges::contains(prelude, true);
    for (size_t i = 0; i < graph.nodes.size(); ++i)
      add(graph.nodes[i], cache_owners[i], has_prelude && !prelude[i] ? 1 : 0);
  }

  std::vector<Stage> stages() && {
    const size_t count = members_.empty() ? 0 : std::ranges::max(stage_of_) + 1;
    std::vector<Stage> stages(count);
    std::vector<std::set<int>> pending(count);
    std::vector<bool> is_wanted(origins_.size());
    // Only what someone wants is computed, so the stages are filled from the last one back.
    const auto want = [&](ValueId value, Stage* reader) {
      if (is_wanted[value]) return;
      is_wanted[value] = true;
      if (reader != nullptr) reader->last_read.push_back(value);
      const int member = origins_[value].member;
      if (member < 0) return;
      if (!members_[member].op.host_step) stages[stage_of_[member]].segment.outputs.push_back(value);
      pending[stage_of_[member]].insert(member);
    };
    for (const ValueId output : graph_.outputs) want(output, nullptr);
    for (size_t index = count; index-- > 0;) {
      Stage& stage = stages[index];
      fill_segment(index, pending[index], stage.segment);
      for (const Segment::Input& input : stage.segment.inputs) want(input.value, &stage);
      for (const Member& owner : stage.segment.cache_owners) {
        for (const ValueId length : owner.lengths()) want(length, &stage);
      }
      for (auto member = pending[index].end(); member != pending[index].begin();) {
        if (!members_[*--member].op.host_step) continue;
        stage.host_steps.push_back(members_[*member]);
        for (const ValueId input : members_[*member].node->values_read()) want(input, &stage);
      }
      std::ranges::reverse(stage.host_steps);
    }
    return stages;
  }

 private:
  enum class Source : uint8_t { constants, shapes, data };

  struct Origin {
    int member = -1;
    Source source = Source::data;
    size_t traced = 0;   // The first segment that can read the value.
    size_t known = 0;    // The first that can read it while planning.
    size_t on_host = 0;  // The first stage whose host steps can.
  };

  // A node goes into the earliest stage that has all it needs.
  void add(const Node& node, bool owns_caches, size_t stage) {
    Member& member = members_.emplace_back(graph_, node, owns_caches);
    const bool is_host_step = member.op.host_step != nullptr;
    Source source = is_host_step || member.keys ? Source::data : Source::constants;
    for (const ValueId input : node.values_read()) {
      const Origin& origin = origins_[input];
      stage = std::max(stage, is_host_step ? origin.on_host : origin.traced);
      source =
          std::max(source, std::min(origin.source, member.op.declaration->reads_data ? Source::data : Source::shapes));
    }
    for (const ValueId input : member.host_inputs()) stage = std::max(stage, origins_[input].known);
    if (owns_caches) {
      for (const ValueId length : member.lengths()) stage = std::max(stage, origins_[length].on_host);
    }
    if (source != Source::data) member.form = form_of(node);
    const size_t next = is_host_step ? stage : stage + 1;
    for (const ValueId output : node.values_written()) {
      origins_[output] = {static_cast<int>(stage_of_.size()), source, stage, source == Source::data ? next : stage,
                          next};
    }
    stage_of_.push_back(stage);
  }

  int form_of(const Node& node) {
    // NaN has no order.
    for (const auto& [name, value] : node.attributes) {
      if (std::holds_alternative<float>(value) || std::holds_alternative<std::vector<float>>(value)) return -1;
    }
    return forms_.try_emplace(node.form(), static_cast<int>(forms_.size())).first->second;
  }

  // Whatever follows from constants alone is traced again by each segment that reads it, to stay a constant.
  void fill_segment(size_t stage, std::set<int> pending, Segment& segment) const {
    std::vector<Member> members;
    std::erase_if(pending, [&](int member) { return members_[member].op.host_step != nullptr; });
    while (!pending.empty()) {
      const Member& member = members.emplace_back(members_[pending.extract(std::prev(pending.end())).value()]);
      for (const ValueId input : member.node->values_read()) {
        const Origin& origin = origins_[input];
        const bool is_traced_here = origin.source == Source::constants || origin.on_host == stage + 1;
        if (is_traced_here && origin.member >= 0) pending.insert(origin.member);
      }
    }
    std::ranges::reverse(members);
    segment = Segment::computing(segment.outputs, graph_, std::move(members));
  }

  const Graph& graph_;
  std::vector<Origin> origins_;
  std::vector<Member> members_;
  std::vector<size_t> stage_of_;
  std::map<decltype(Node().form()), int> forms_;
};

}  // namespace

std::vector<Stage> cut_into_stages(const Graph& graph, bool passes_caches_by_reference) {
  return Cutter(graph, passes_caches_by_reference ? find_cache_owners(graph) : std::vector<bool>(graph.nodes.size()))
      .stages();
}

}  // namespace ortmlx
