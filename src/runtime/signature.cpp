#include "runtime/signature.h"

#include <climits>
#include <utility>

namespace ortmlx {

std::string signature_of(const void* owner, std::span<const Argument> arguments) {
  std::string signature;
  signature.reserve(128);
  append_bytes(signature, reinterpret_cast<uintptr_t>(owner));
  for (const Argument& argument : arguments) {
    const HostTensor& tensor = *argument.tensor;
    append_bytes(signature, tensor.rank());
    for (const int size : tensor.shape) append_bytes(signature, size);
    if (argument.steers_shapes && tensor.count() > 0) signature.append(tensor.data<char>(), tensor.size());
  }
  return signature;
}

std::shared_ptr<const Growth::Guess> Growth::next(const void* owner, std::span<const Argument> arguments) {
  const auto hash = [&](std::span<const Argument> some) { return std::hash<std::string>()(signature_of(owner, some)); };
  const std::lock_guard lock(mutex_);
  Trend& trend = trends_[owner];
  trend.shapes.resize(arguments.size());
  const auto guess = std::make_shared<Guess>();
  guess->tensors.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    HostTensor& tensor = guess->tensors.emplace_back(*arguments[i].tensor);
    guess->arguments.push_back({&tensor, arguments[i].steers_shapes});
    const Shape before = std::exchange(trend.shapes[i], tensor.shape);
    if (arguments[i].steers_shapes || before.size() != tensor.shape.size()) continue;
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (tensor.shape[axis] - before[axis] == 1 && tensor.shape[axis] < INT_MAX) ++tensor.shape[axis];
    }
  }
  return std::exchange(trend.guessed, hash(guess->arguments)) == hash(arguments) ? guess : nullptr;
}

}  // namespace ortmlx
