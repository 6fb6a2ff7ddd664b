#include "core/timeline.h"

#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace ortmlx {
namespace {

constexpr std::string_view kOpening =
    R"([{"ph":"M","name":"process_name","pid":1,"args":{"name":"MLXExecutionProvider"}})";
constexpr std::string_view kClosing = "\n]\n";
constexpr size_t kMostPendingBytes = size_t{1} << 20U;

int thread_number() {
  static std::atomic<int> last = 0;
  thread_local const int number = ++last;
  return number;
}

double microseconds(Timeline::Clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

}  // namespace

Timeline& Timeline::open(const std::string& given) {
  const std::string path = std::filesystem::absolute(given).lexically_normal();
  static std::mutex mutex;
  static auto& timelines = *std::make_unique<std::map<std::string, Timeline>>().release();
  const std::lock_guard lock(mutex);
  if (!timelines.contains(path)) {
    if (!(std::ofstream(path) << kOpening << kClosing << std::flush)) {
      reject("the trace '", path, "' cannot be written: ", std::strerror(errno));
    }
    timelines[path].path_ = path;
  }
  return timelines.at(path);
}

void Timeline::add(std::string_view category, std::string_view name, const Details& details, Clock::time_point start) {
  const Clock::duration duration = Clock::now() - start;
  nlohmann::json event{{"ph", "X"},
                       {"cat", category},
                       {"name", name},
                       {"pid", 1},
                       {"tid", thread_number()},
                       {"ts", microseconds(start.time_since_epoch())},
                       {"dur", microseconds(duration)},
                       {"args", nlohmann::json::object()}};
  for (const auto& entry : details) {
    std::visit([&](const auto& value) { event["args"][entry.first] = value; }, entry.second);
  }
  const std::string line = event.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  const std::lock_guard lock(mutex_);
  pending_ += ",\n" + line;
  if (pending_.size() > kMostPendingBytes) write_pending();
}

void Timeline::flush() {
  const std::lock_guard lock(mutex_);
  write_pending();
}

void Timeline::write_pending() {
  std::fstream file(path_, std::ios::in | std::ios::out);
  if (!file.seekp(-std::ssize(kClosing), std::ios::end)) {
    file = std::fstream(path_, std::ios::out);
    file << kOpening;
  }
  file << pending_ << kClosing;
  pending_.clear();
}

}  // namespace ortmlx
