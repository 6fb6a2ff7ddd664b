// Errors whose message is meant for the user.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace ortmlx {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// "[2, 3]" for a shape or any other list.
template <class List>
std::string bracketed(const List& list) {
  std::string joined;
  for (const auto& item : list) joined += text(joined.empty() ? "" : ", ", item);
  return "[" + joined + "]";
}

// Memory of the host or of a GPU has run short.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

// The model, an input or an option is at fault.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw std::invalid_argument(text(parts...));
}

// The machine or the installation is at fault.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(text(parts...));
}

}  // namespace ortmlx
