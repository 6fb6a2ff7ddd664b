#include "tape/origins.h"

namespace ortmlx {

std::pair<std::vector<uintptr_t>, std::set<uintptr_t>> Origins::enter(Arrays pending) {
  std::vector<uintptr_t> added;
  std::set<uintptr_t> known;
  while (!pending.empty()) {
    const array node = std::move(pending.back());
    pending.pop_back();
    if (node.inputs().empty()) continue;
    if (!entries_.try_emplace(node.id(), Entry{node, {}}).second) {
      known.insert(node.id());
      continue;
    }
    added.push_back(node.id());
    pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
  }
  return {added, known};
}

void Origins::assign(const Arrays& results, const std::string& name) {
  for (const uintptr_t id : enter(results).first) entries_.at(id).names = {names_.size()};
  names_.push_back(name);
}

void Origins::inherit(const array& replacement, const array& replaced) {
  // A replacement that drops an operand would otherwise inherit from everything before that one.
  constexpr size_t kMostVisited = 64;
  auto [added, seen] = enter({replacement});
  std::set<size_t> names;
  Arrays absorbed{replaced};
  for (size_t i = 0; i < std::min(absorbed.size(), kMostVisited); ++i) {
    const array node = absorbed[i];
    const auto entry = entries_.find(node.id());
    if (node.inputs().empty() || entry == entries_.end() || !seen.insert(node.id()).second) continue;
    names.insert(entry->second.names.begin(), entry->second.names.end());
    absorbed.insert(absorbed.end(), node.inputs().begin(), node.inputs().end());
  }
  for (const uintptr_t id : added) entries_.at(id).names = names;
}

std::vector<std::string> Origins::names(const array& node) const {
  std::vector<std::string> result;
  if (const auto entry = entries_.find(node.id()); entry != entries_.end()) {
    for (const size_t index : entry->second.names) result.push_back(names_[index]);
  }
  return result;
}

}  // namespace ortmlx
