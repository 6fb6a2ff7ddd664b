// The one thread that calls MLX, whose streams and caches belong to the thread that made them.
#pragma once

#include <functional>
#include <future>

#include "core/mlx.h"

namespace ortmlx {

// Runs `work` on the MLX thread and waits for it; an exception travels back to the caller. Arrays that
// `work` builds belong to the CPU stream, which takes every type, until a back end moves them.
void on_mlx_thread(const std::function<void()>& work);

// Work for that thread that nothing depends on. Its errors are dropped, and the end of the scope waits for it.
class Background {
 public:
  Background() = default;
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background();

  void start(std::function<void()> work);

 private:
  std::vector<std::future<void>> pending_;
};

// Makes `device` MLX's default for a scope. The default is process-wide, so it is always put back.
class DefaultDevice {
 public:
  explicit DefaultDevice(mx::Device device) : previous_(mx::default_device()) { mx::set_default_device(device); }
  DefaultDevice(const DefaultDevice&) = delete;
  DefaultDevice& operator=(const DefaultDevice&) = delete;
  ~DefaultDevice() { mx::set_default_device(previous_); }

 private:
  mx::Device previous_;
};

// The outputs of `node`'s primitive applied to other inputs on `stream`, not yet evaluated.
Arrays reapply(const array& node, const Arrays& inputs, mx::Stream stream);

// A copy of row-major host memory in an array that MLX owns.
array to_array(const void* data, const Shape& shape, mx::Dtype dtype);

}  // namespace ortmlx
