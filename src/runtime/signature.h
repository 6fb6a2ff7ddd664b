// What a plan depends on, and a guess at what the next one will.
#pragma once

#include <map>
#include <mutex>

#include "core/host_value.h"

namespace ortmlx {

struct Argument {
  const HostTensor* tensor;
  bool steers_shapes;  // It is traced as a constant, and its elements are part of the signature.
};

std::string signature_of(const void* owner, std::span<const Argument> arguments);

// Follows the sizes that go up by one from each new signature of an owner to the next.
class Growth {
 public:
  // Only the tensors that steer shapes have elements, which are those of the arguments before.
  struct Guess {
    std::vector<HostTensor> tensors;
    std::vector<Argument> arguments;
  };

  // Takes the arguments of a new signature. Null unless the last guess was right.
  std::shared_ptr<const Guess> next(const void* owner, std::span<const Argument> arguments);

 private:
  struct Trend {
    std::vector<Shape> shapes;
    size_t guessed = 0;  // The hash of a signature.
  };

  std::mutex mutex_;
  std::map<const void*, Trend> trends_;
};

}  // namespace ortmlx
