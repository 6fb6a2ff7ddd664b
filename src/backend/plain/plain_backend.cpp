#include "backend/plain/plain_backend.h"

#include <cstring>

#include "backend/plain/mlx_settings.h"
#include "core/mlx_thread.h"
#include "fused/check.h"
#include "fused/repeat.h"

namespace ortmlx::plain {
namespace {

// Compiling takes far longer than a run, so it waits until a signature has proved common.
constexpr int kRunsBeforeCompiling = 4;

constexpr size_t kBytesPerNode = 1024;

// On the CPU, it would need a C++ compiler at run time.
bool compiles(mx::Device device, const GpuSettings& settings) {
  return device == mx::Device::gpu && settings.replays && !settings.deterministic;
}

class PlainExecutable final : public Executable {
 public:
  PlainExecutable(const Tape& tape, mx::Device device, const GpuSettings& settings)
      : tape_(with_check_results(tape)),
        device_(device),
        allow_tf32_(settings.allow_tf32),
        compiles_(compiles(device, settings)) {
    fused::expand(tape_, [](const array&) { return false; });
    // MLX's compiler writes captured scalars into kernels with seven digits, so constants are arguments.
    for (const array& node : tape_.nodes()) {
      const WeightPtr weight = weight_of(node);
      if (!weight) continue;
      leaves_.push_back(node);
      weights_.push_back(*weight->form("mlx", [&] { return hand_to_mlx(*weight); }));
    }
    leaves_.insert(leaves_.end(), tape_.inputs().begin(), tape_.inputs().end());
  }

  PlainExecutable(const PlainExecutable&) = delete;
  PlainExecutable& operator=(const PlainExecutable&) = delete;

  ~PlainExecutable() override {
    // The compiled function lives in a cache of the thread that made it.
    if (compiled_) on_mlx_thread([&] { compiled_ = nullptr; });
  }

  void run(const Invocation& invocation) const override {
    on_mlx_thread([&] {
      const DefaultDevice device(device_);
      const auto settings = mlx_settings(allow_tf32_);
      Arrays arguments = weights_;
      for (size_t i = 0; i < invocation.inputs.size(); ++i) {
        arguments.push_back(to_array(invocation.inputs[i], tape_.inputs()[i].shape(), tape_.inputs()[i].dtype()));
      }
      if (compiles_ && !compiled_ && ++runs_ > kRunsBeforeCompiling) {
        compiled_ = mx::compile(std::function([this](const Arrays& leaves) { return replay(leaves); }));
      }
      Arrays results = compiled_ ? compiled_(arguments) : replay(arguments);
      mx::eval(results);
      for (size_t i = 0, at = invocation.outputs.size(); i < checks_.size(); ++i, at += 2) {
        if (!results[at].item<bool>()) reject(checks_[i].message(results[at + 1].item<int64_t>()));
      }
      for (size_t i = 0; i < invocation.outputs.size(); ++i) {
        if (results[i].size() > 0) std::memcpy(invocation.outputs[i], results[i].data<void>(), results[i].nbytes());
      }
    });
  }

  size_t own_bytes() const override { return tape_.nodes().size() * kBytesPerNode; }
  size_t context_bytes() const override { return 0; }

 private:
  static std::shared_ptr<array> hand_to_mlx(Weight& weight) {
    auto copy = std::make_shared<array>(to_array(weight.bytes().get(), weight.shape(), dtype_of(weight.type())));
    weight.release([copy](std::byte* bytes) { std::memcpy(bytes, copy->data<void>(), copy->nbytes()); });
    return copy;
  }

  // Adds two outputs for each check: whether it held, and the first value for which it did not.
  Tape with_check_results(const Tape& tape) {
    Arrays outputs = tape.outputs();
    for (const array& node : tape.nodes()) {
      const auto* check = fused::as<fused::Check>(node);
      if (check == nullptr) continue;
      checks_.push_back(*check);
      const array values = mx::flatten(node.inputs()[0]);
      const array valid = check->valid(values);
      outputs.push_back(mx::all(valid));
      outputs.push_back(mx::astype(mx::take(values, mx::argmin(mx::astype(valid, mx::uint8))), mx::int64));
    }
    return {tape.inputs(), std::move(outputs)};
  }

  mx::Stream stream_for(const array& node) const {
    return mx::default_stream(needs_cpu(node) ? mx::Device(mx::Device::cpu) : device_);
  }

  Arrays apply(const array& node, const Arrays& inputs) const {
    // On the CPU, MLX's own float32 exponential overflows too early, from 88 on.
    if (device_ == mx::Device::cpu && is(node, "Exp")) {
      return {mx::astype(mx::exp(mx::astype(inputs[0], mx::float64)), node.dtype())};
    }
    return reapply(node, inputs, stream_for(node));
  }

  Arrays replay(const Arrays& arguments) const {
    NodeMap<array> values;
    for (size_t i = 0; i < leaves_.size(); ++i) values.emplace(leaves_[i].id(), arguments[i]);
    for (const array& node : tape_.nodes()) {
      if (values.contains(node.id())) continue;
      Arrays inputs;
      for (const array& input : node.inputs()) inputs.push_back(values.at(input.id()));
      const Arrays outputs = node.outputs();
      const Arrays results = apply(node, inputs);
      for (size_t i = 0; i < outputs.size(); ++i) values.emplace(outputs[i].id(), results[i]);
    }
    Arrays results;
    for (const array& output : tape_.outputs()) {
      const array& value = values.at(output.id());
      results.push_back(value.size() == 0 ? value : mx::contiguous(value, false, stream_for(output)));
    }
    return results;
  }

  std::vector<fused::Check> checks_;
  Tape tape_;
  mx::Device device_;
  bool allow_tf32_, compiles_;
  Arrays leaves_;
  Arrays weights_;
  // Touched only on the MLX thread.
  mutable int runs_ = 0;
  mutable std::function<Arrays(const Arrays&)> compiled_;
};

class PlainBackend final : public Backend {
 public:
  PlainBackend(mx::Device device, GpuSettings settings) : device_(device), settings_(std::move(settings)) {}

  std::unique_ptr<Executable> prepare(Tape tape) override {
    fused::unroll(tape);
    return std::make_unique<PlainExecutable>(tape, device_, settings_);
  }

  bool is_plain() const override { return true; }
  int runs_until_warm() const override { return compiles(device_, settings_) ? kRunsBeforeCompiling + 1 : 1; }

 private:
  mx::Device device_;
  GpuSettings settings_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(mx::Device device, const GpuSettings& settings) {
  return std::make_unique<PlainBackend>(device, settings);
}

}  // namespace ortmlx::plain
