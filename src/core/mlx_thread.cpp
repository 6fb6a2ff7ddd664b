#include "core/mlx_thread.h"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>

namespace ortmlx {
namespace {

// MLX's compiler recurses once for each node of a graph.
constexpr size_t kStackSize = size_t{256} << 20;

class MlxThread {
 public:
  MlxThread() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackSize);
    const auto entry = [](void* self) -> void* { static_cast<MlxThread*>(self)->serve(); };
    const int error = pthread_create(&thread_, &attributes, entry, this);
    pthread_attr_destroy(&attributes);
    if (error != 0) fail("cannot start the MLX thread: ", std::strerror(error));
  }

  bool is_current() const { return getpid() == process_ && pthread_equal(pthread_self(), thread_) != 0; }

  std::future<void> start(std::function<void()> work) {
    if (getpid() != process_) {
      fail(
          "this process was forked after MLX had started. Start workers with the 'spawn' method, or "
          "fork before the first session is made");
    }
    // The work is destroyed before anyone hears that it is done.
    std::packaged_task<void()> task([work = std::move(work)]() mutable {
      const DefaultDevice host(mx::Device::cpu);
      std::exchange(work, nullptr)();
    });
    auto done = task.get_future();
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    wake_.notify_one();
    return done;
  }

 private:
  [[noreturn]] void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return !tasks_.empty(); });
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  pid_t process_ = getpid();
  pthread_t thread_{};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::packaged_task<void()>> tasks_;
};

// Never destroyed: ending the thread would run MLX's CUDA destructors at an unknown point of exit.
MlxThread& mlx_thread() {
  static MlxThread* const thread = std::make_unique<MlxThread>().release();
  return *thread;
}

}  // namespace

void on_mlx_thread(const std::function<void()>& work) {
  if (mlx_thread().is_current()) return work();
  mlx_thread().start(std::cref(work)).get();
}

void Background::start(std::function<void()> work) {
  if (!mlx_thread().is_current()) pending_.push_back(mlx_thread().start(std::move(work)));
}

Background::~Background() {
  for (const std::future<void>& work : pending_) work.wait();
}

Arrays reapply(const array& node, const Arrays& inputs, mx::Stream stream) {
  // MLX has no way to copy a primitive to another stream, and ours are shared with nobody.
  const_cast<mx::Stream&>(node.primitive().stream()) = stream;
  std::vector<Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const array& output : node.outputs()) {
    shapes.push_back(output.shape());
    dtypes.push_back(output.dtype());
  }
  return array::make_arrays(std::move(shapes), dtypes, node.primitive_ptr(), inputs);
}

array to_array(const void* data, const Shape& shape, mx::Dtype dtype) {
  array copy(mx::allocator::malloc(element_count(shape) * dtype.size()), shape, dtype);
  if (copy.size() > 0) std::memcpy(copy.data<void>(), data, copy.nbytes());
  return copy;
}

}  // namespace ortmlx
