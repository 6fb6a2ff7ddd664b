#include "runtime/options.h"

#include <charconv>
#include <functional>

namespace ortmlx {
namespace {

struct Entry {
  const std::string& key;
  const std::string& value;

  size_t choice(std::initializer_list<std::string_view> choices) const {
    const auto* found = std::ranges::find(choices, value);
    if (found == choices.end()) reject("option '", key, "' is '", value, "'; valid values: ", bracketed(choices));
    return found - choices.begin();
  }

  bool flag() const { return choice({"0", "1", "false", "true", "False", "True"}) % 2 == 1; }

  template <class Number>
  Number count() const {
    Number number{};
    const char* end = value.data() + value.size();
    const auto [stop, error] = std::from_chars(value.data(), end, number);
    if (error != std::errc{} || stop != end || value.starts_with('-')) {
      reject("option '", key, "' is '", value, "'; valid values: whole numbers from 0 to ",
             std::numeric_limits<Number>::max());
    }
    return number;
  }
};

}  // namespace

Options Options::parse(const OptionEntries& entries) {
  Options options;
  const std::map<std::string, std::function<void(const Entry&)>> readers{
      {"allow_tf32", [&](const Entry& e) { options.gpu.allow_tf32 = e.flag(); }},
      {"backend", [&](const Entry& e) { options.plain = e.choice({"tuned", "plain"}) == 1; }},
      {"cache_limit_bytes", [&](const Entry& e) { options.cache_limit_bytes = e.count<size_t>(); }},
      {"device", [&](const Entry& e) { options.device = static_cast<Device>(e.choice({"auto", "gpu", "cpu"})); }},
      {"device_id", [&](const Entry& e) { options.gpu.device_id = e.count<int>(); }},
      {"max_loop_trips", [&](const Entry& e) { options.max_loop_trips = e.count<int64_t>(); }},
  };
  for (const auto& [key, value] : entries) {
    const auto reader = readers.find(key);
    if (reader == readers.end()) {
      std::vector<std::string> keys;
      for (const auto& known : readers) keys.push_back(known.first);
      reject("unknown option '", key, "'; valid options: ", bracketed(keys));
    }
    reader->second({key, value});
  }
  return options;
}

}  // namespace ortmlx
