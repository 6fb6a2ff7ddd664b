#include "runtime/segment.h"

#include <random>

namespace ortmlx {
namespace {

KeySource seeded_keys(const Node& node) {
  const auto seed = node.attributes.find("seed");
  std::mt19937_64 generator(std::random_device{}());
  if (seed != node.attributes.end()) {
    const float* number = std::get_if<float>(&seed->second);
    generator.seed(number != nullptr ? std::bit_cast<uint32_t>(*number) : node.get<int64_t>("seed"));
  }
  return std::make_shared<std::atomic<uint64_t>>(generator());
}

Arrays lower(const Member& member, const ops::Inputs& inputs, Folder& folder) {
  for (const size_t index : member.host_indices()) {
    if (inputs.has(index)) folder.fold(inputs[index]);
  }
  try {
    Arrays results = member.op.lowering(inputs).arrays;
    for (const array& result : results) element_count(result.shape());
    return results;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    reject(member.label, " with inputs ", inputs.describe(), ": ", error.what());
  }
}

// Every layer of a model repeats the same shape arithmetic, which this lowers only once.
class Repeats {
 public:
  array constant_for(const WeightPtr& weight) {
    constexpr size_t kLargestCompared = 32;
    if (weight->size() > kLargestCompared || weight->type() != Type::i64 || weight->shape().size() > 1)
      return constant(weight);
    key_.assign(1, static_cast<char>(weight->shape().size()));
    key_.append(reinterpret_cast<const char*>(weight->bytes().get()), weight->size());
    const auto found = constants_.find(key_);
    return (found != constants_.end() ? found : constants_.emplace(key_, constant(weight)).first)->second;
  }

  Arrays lowered(const Member& member, const ops::Inputs& inputs, Folder& folder) {
    if (member.form < 0) return lower(member, inputs, folder);
    key_.clear();
    append_bytes(key_, member.form);
    for (size_t i = 0; i < member.node->inputs.size(); ++i) {
      if (!inputs.has(i)) continue;
      if (member.op.declaration->reads_data) append_bytes(key_, inputs[i].id());
      append_bytes(key_, inputs[i].ndim());
      for (const int size : inputs[i].shape()) append_bytes(key_, size);
    }
    const auto found = results_.find(key_);
    return (found != results_.end() ? found : results_.emplace(key_, lower(member, inputs, folder)).first)->second;
  }

 private:
  std::string key_;
  ankerl::unordered_dense::map<std::string, array> constants_;
  ankerl::unordered_dense::map<std::string, Arrays> results_;
};

}  // namespace

Member::Member(const Graph& graph, const Node& node, bool owns_caches)
    : node(&node), op(ops::resolve(graph, node)), label(node.label()) {
  if (op.declaration->draws != nullptr && op.declaration->draws(node)) keys = seeded_keys(node);
  if (owns_caches) {
    caches = &op.declaration->cache_ports.value();
    op.lowering = caches->builder(node);
  }
}

std::span<const size_t> Member::host_indices() const {
  return caches != nullptr ? std::span<const size_t>() : op.declaration->host_indices;
}

std::vector<ValueId> Member::host_inputs() const {
  std::vector<ValueId> values;
  for (const size_t index : host_indices()) {
    if (node->has_input(index)) values.push_back(node->inputs[index]);
  }
  return values;
}

Segment Segment::computing(std::vector<ValueId> outputs, const Graph& graph, std::vector<Member> members,
                           std::set<ValueId> steering) {
  Segment segment;
  segment.outputs = std::move(outputs);
  std::set wanted(std::from_range, segment.outputs);
  for (Member& member : std::views::reverse(members)) {
    size_t provided = 0;
    bool steers = false;
    for (const ValueId output : member.node->values_written()) {
      provided += wanted.erase(output);
      steers |= member.op.declaration->reads_data && steering.contains(output);
    }
    if (provided == 0) continue;
    wanted.insert_range(member.node->values_read());
    steering.insert_range(steers ? member.node->values_read() : member.host_inputs());
    segment.members.push_back(std::move(member));
  }
  std::ranges::reverse(segment.members);
  std::set<ValueId> pasts;
  for (const Member& member : segment.members) {
    if (member.keys) segment.keys.push_back(member.keys);
    if (member.caches == nullptr) continue;
    segment.cache_owners.push_back(member);
    for (const size_t index : member.caches->pasts) pasts.insert(member.node->inputs[index]);
  }
  for (const ValueId input : wanted) {
    if (!graph.values[input].weight) segment.inputs.push_back({input, steering.contains(input), pasts.contains(input)});
  }
  return segment;
}

Arrays Segment::trace(const Graph& graph, const Arrays& arguments, Folder& folder, Origins* origins) const {
  ankerl::unordered_dense::map<ValueId, ops::Value> values;
  values.reserve(2 * members.size());
  auto argument = arguments.begin();
  for (const Input& input : inputs) values[input.value] = *argument++;
  Repeats repeats;
  int first_cache = 0;
  for (const Member& member : members) {
    std::vector<ops::Value> operands;
    operands.reserve(member.node->inputs.size());
    for (const ValueId input : member.node->inputs) {
      if (input != kAbsent && !values[input]) values[input] = repeats.constant_for(graph.values[input].weight);
      operands.push_back(input == kAbsent ? std::nullopt : values[input]);
    }
    ops::Value hidden;
    if (member.keys) hidden = *argument++;
    if (member.caches != nullptr) {
      hidden = slice_axis(arguments.back(), 0, first_cache, first_cache + 2);
      first_cache += 2;
    }
    const Arrays results = repeats.lowered(member, {std::move(operands), member.label, hidden}, folder);
    if (origins != nullptr) origins->assign(results, member.node->name);
    for (size_t i = 0; i < member.node->outputs.size(); ++i) {
      if (!member.node->has_output(i)) continue;
      const ValueInfo& output = graph.values[member.node->outputs[i]];
      if (i >= results.size() || (output.type != Type::none && type_of(results[i]) != carrier_of(output.type))) {
        fail(member.label, ": output ", i, " is not of the declared type ", name_of(output.type));
      }
      values[member.node->outputs[i]] = results[i];
    }
  }
  Arrays results;
  for (const ValueId output : outputs) results.push_back(values[output].value());
  return results;
}

}  // namespace ortmlx
