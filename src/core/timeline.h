// Timed events in a JSON file that Perfetto and chrome://tracing read.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <variant>
#include <vector>

namespace ortmlx {

// Any thread may use it.
class Timeline {
 public:
  using Clock = std::chrono::steady_clock;
  using Details = std::map<std::string, std::variant<int64_t, std::string, std::vector<std::string>>>;

  // All sessions of a process that name one path share its timeline. The first one empties the file.
  static Timeline& open(const std::string& given);

  // An event that ends now.
  void add(std::string_view category, std::string_view name, const Details& details = {},
           Clock::time_point start = Clock::now());

  // Writes out the events so far, and leaves the file complete. A file that cannot be written loses them.
  void flush();

 private:
  void write_pending();

  std::mutex mutex_;
  std::string path_, pending_;
};

// An event that lasts for a scope. With no timeline it does nothing. The name must outlive it.
class Span {
 public:
  Span(Timeline* timeline, std::string_view category, std::string_view name)
      : timeline_(timeline), category_(category), name_(name) {
    if (timeline_ != nullptr) start_ = Timeline::Clock::now();
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (timeline_ != nullptr) timeline_->add(category_, name_, details, start_);
  }

  Timeline::Details details;

 private:
  Timeline* timeline_;
  std::string_view category_, name_;
  Timeline::Clock::time_point start_;
};

}  // namespace ortmlx
