// Runs a model without Python, on inputs of zeros, and prints the time of a run: run_model PLUGIN MODEL
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>

namespace {

Ort::Session open_session(Ort::Env& environment, const char* plugin, const char* model) {
  environment.RegisterExecutionProviderLibrary("MLXExecutionProvider", plugin);
  const std::vector<Ort::ConstEpDevice> devices = environment.GetEpDevices();
  const auto ours =
      std::ranges::find_if(devices, [](auto device) { return std::string(device.EpName()) == "MLXExecutionProvider"; });
  Ort::SessionOptions options;
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  options.AppendExecutionProvider_V2(environment, {*ours},
                                     std::unordered_map<std::string, std::string>{{"device", "auto"}});
  return {environment, model, options};
}

// A batch of one, and 128 for any other size that the model leaves open.
Ort::Value zeros(const Ort::TypeInfo& type) {
  std::vector<int64_t> shape = type.GetTensorTypeAndShapeInfo().GetShape();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) shape[axis] = axis == 0 ? 1 : 128;
  }
  Ort::Value value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(),
                                              type.GetTensorTypeAndShapeInfo().GetElementType());
  std::memset(value.GetTensorMutableRawData(), 0, value.GetTensorSizeInBytes());
  return value;
}

void time_runs(Ort::Session& session) {
  constexpr int kRuns = 100;
  Ort::IoBinding binding(session);
  const std::vector<std::string> inputs = session.GetInputNames();
  for (size_t i = 0; i < inputs.size(); ++i) binding.BindInput(inputs[i].c_str(), zeros(session.GetInputTypeInfo(i)));
  binding.BindOutput(session.GetOutputNames()[0].c_str(),
                     Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));

  for (int run = 0; run < kRuns; ++run) session.Run({}, binding);
  const auto start = std::chrono::steady_clock::now();
  for (int run = 0; run < kRuns; ++run) session.Run({}, binding);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

  const std::vector<Ort::Value> outputs = binding.GetOutputValues();
  if (outputs[0].GetTensorTypeAndShapeInfo().GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
    std::cout << "first element: " << *outputs[0].GetTensorData<float>() << '\n';
  }
  std::cout << "ms for a run: " << time.count() / kRuns << '\n';
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: run_model PLUGIN MODEL");
  Ort::Env environment;
  Ort::Session session = open_session(environment, arguments[1], arguments[2]);
  time_runs(session);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
