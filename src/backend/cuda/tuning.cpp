#include "backend/cuda/tuning.h"

#include <mutex>
#include <unordered_map>

#include "backend/cuda/blas.h"
#include "backend/cuda/tuning_cache.h"
#include "core/bytes.h"

namespace ortmlx::cuda {
namespace {

using steps::Operands;
using LauncherPtr = std::shared_ptr<const Launcher>;

constexpr size_t kTilingsTimed = 12;
constexpr int kAlgorithmsTimed = 4;
constexpr float kCrowdingMilliseconds = 6e-4F;

// Below this many multiplications cuBLAS cannot make up for the overlap that our kernels have with their
// neighbours, and is not worth loading.
constexpr double kSmallestForBlas = 1.5e9;

double multiplications(const MatrixJob& job) {
  return static_cast<double>(job.batch.count) * job.rows * job.columns * job.depth;
}

// Everything that a launcher depends on.
std::string key_of(const Gpu& gpu, const MatrixJob& job, const Operands& operands) {
  std::string key;
  append_bytes(key, gpu.id, gpu.settings.allow_tf32, alignment_of(operands), job.batch.shape, job.batch.strides,
               job.result_stride, job.left_stride, job.right_stride, job.alpha, job.rows, job.columns, job.depth,
               job.type, job.activation, job.has_bias, job.has_residual, job.right_is_constant, job.windowed,
               job.window);
  return key;
}

// The winner for a key, for as long as some plan uses it. Only one product is timed at once.
LauncherPtr shared_winner(const std::string& key, const std::function<Launcher()>& find) {
  static std::mutex mutex;
  static auto& winners = *std::make_unique<std::unordered_map<std::string, std::weak_ptr<const Launcher>>>().release();
  const std::lock_guard lock(mutex);
  if (LauncherPtr known = winners[key].lock()) return known;
  std::erase_if(winners, [](const auto& entry) { return entry.second.expired(); });
  auto winner = std::make_shared<const Launcher>(find());
  winners[key] = winner;
  return winner;
}

// A product never writes to its inputs, so it can be repeated on the operands of the run.
float milliseconds(const Launcher& launcher, int repeats, const Operands& operands, const Queue& queue) {
  const GraphInstance graph = queue.record([&](Queue& recorder) {
    for (int i = 0; i < repeats; ++i) launcher(operands, recorder);
  });
  const std::array marks{make_event(0), make_event(0), make_event(0)};
  for (const Event& mark : marks) {
    check(cudaGraphLaunch(graph.get(), queue.stream()));
    check(cudaEventRecord(mark.get(), queue.stream()));
  }
  check(cudaStreamSynchronize(queue.stream()));
  std::array<float, 2> times{};
  for (size_t i = 0; i < times.size(); ++i) check(cudaEventElapsedTime(&times[i], marks[i].get(), marks[i + 1].get()));
  return std::ranges::min(times);
}

Launcher own_launcher(const Gpu& gpu, const MatrixJob& job, const Tiling& tiling) {
  return [=](const Operands& operands, Queue& queue) { multiply(gpu, job, tiling, operands, queue); };
}

// cuBLAS has no exact GELU, and its ReLU makes no promise about NaN.
Launcher with_activation(const MatrixJob& job, Launcher product) {
  if (job.activation == Activation::none) return product;
  return [=](const Operands& operands, Queue& queue) {
    product(operands, queue);
    activate_in_place(queue, operands.at[0], job.batch.count * job.rows * job.columns, job.type, job.activation);
  };
}

Launcher fastest(const Gpu& gpu, const MatrixJob& job, const Operands& operands, const Queue& queue) {
  std::vector<Launcher> candidates;
  std::vector<Tiling> own = tilings(gpu, job);
  std::erase_if(own, [best = own[0].cycles](const Tiling& tiling) { return tiling.cycles > 2 * best; });
  own.resize(std::min(own.size(), kTilingsTimed));
  candidates.reserve(own.size() + kAlgorithmsTimed);
  for (const Tiling& tiling : own) candidates.push_back(own_launcher(gpu, job, tiling));
  if (multiplications(job) >= kSmallestForBlas) {
    for (const Launcher& launcher : blas_launchers(gpu, job, operands, kAlgorithmsTimed)) {
      candidates.push_back(with_activation(job, launcher));
    }
  }
  const auto time_all = [&] {
    const auto repeats = static_cast<int>(std::clamp(2e10 / multiplications(job), 2.0, 12.0));
    std::vector<float> times;
    times.reserve(candidates.size());
    for (const Launcher& candidate : candidates) times.push_back(milliseconds(candidate, repeats, operands, queue));
    // A grid that fills the GPU keeps the next kernel from fetching its weights early, which timing one product
    // with warm weights cannot show.
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i].blocks > gpu.multiprocessors) times[i] += kCrowdingMilliseconds * static_cast<float>(repeats);
    }
    return static_cast<size_t>(std::ranges::min_element(times) - times.begin());
  };
  std::string key = key_of(gpu, job, operands) + text(gpu.name, ' ', blas_version(), ' ', candidates.size());
  for (const Tiling& tiling : own) key += text(' ', tiling.rows, 'x', tiling.columns, 'x', tiling.splits);
  return candidates[remembered_choice(gpu.settings.tuning_cache, key, candidates.size(), time_all)];
}

class Product {
 public:
  Product(const Gpu& gpu, const MatrixJob& job) : gpu_(gpu), job_(job) {}

  void run(const Operands& operands, const Frame& frame) {
    std::unique_lock lock(mutex_);
    if (job_.type == Type::f64) {
      if (!chosen_) chosen_ = std::make_shared<Launcher>(for_doubles(operands));
    } else if (frame.tunes) {
      chosen_ = shared_winner(key_of(gpu_, job_, operands), [&] { return fastest(gpu_, job_, operands, frame.queue); });
    } else if (!chosen_) {
      chosen_ = std::make_shared<Launcher>(own_launcher(gpu_, job_, tilings(gpu_, job_).front()));
    }
    const LauncherPtr launcher = chosen_;
    lock.unlock();
    (*launcher)(operands, frame.queue);
  }

 private:
  Launcher for_doubles(const Operands& operands) const {
    const std::vector<Launcher> found = blas_launchers(gpu_, job_, operands, 1);
    if (found.empty()) fail("cuBLAS has no float64 product of ", job_.rows, " by ", job_.depth, " by ", job_.columns);
    return found.front();
  }

  const Gpu& gpu_;
  MatrixJob job_;
  std::mutex mutex_;
  LauncherPtr chosen_;
};

}  // namespace

steps::Kernel make_kernel(const Gpu& gpu, const MatrixJob& job) {
  return [product = std::make_shared<Product>(gpu, job)](const Operands& operands, const steps::Frame& frame) {
    product->run(operands, Frame::of(frame));
  };
}

}  // namespace ortmlx::cuda
