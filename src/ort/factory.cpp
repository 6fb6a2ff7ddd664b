// The plugin's two entry points, and the factory that offers the provider to ONNX Runtime.
#include "ort/gpu_memory.h"
#include "ort/provider.h"

namespace ortmlx::ort {
namespace {

constexpr auto kVendor = "onnxruntime-ep-mlx-cpp";

// Python selects an offer by matching the device_id option against this metadata key.
constexpr auto kDeviceKey = "cuda_device_id";

// Registered under a name with this ending, the library offers devices whose default memory is the GPU's. They
// are a registration of their own because GenAI selects every offer of a name, and wants host memory.
constexpr std::string_view kGpuMemorySuffix = ".gpu-memory";
constexpr auto kGpuMemoryKey = "gpu_memory";

// The provider takes host tensors, and containers often hide GPUs from ONNX Runtime, so every offer sits
// on the CPU entry. Counting the GPUs would start the driver, which a process that will fork cannot
// afford, so each slot offers one device_id and a session finds out whether it exists.
size_t offer_devices(OrtEpFactory* factory, std::span<const OrtHardwareDevice* const> hardware,
                     std::span<OrtEpDevice*> offers, bool has_gpu_memory) {
  const auto cpu = std::ranges::find_if(hardware, [](const OrtHardwareDevice* device) {
    return Ort::ConstHardwareDevice(device).Type() == OrtHardwareDeviceType_CPU;
  });
  if (cpu == hardware.end()) return 0;
  for (size_t id = 0; id < offers.size(); ++id) {
    Ort::KeyValuePairs metadata;
    metadata.Add(has_gpu_memory ? kGpuMemoryKey : kDeviceKey, std::to_string(id).c_str());
    Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(factory, *cpu, metadata, nullptr, &offers[id]));
    if (has_gpu_memory)
      Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(offers[id], gpu_memory_info(static_cast<int>(id))));
  }
  return offers.size();
}

// The session's configuration, with the first selected offer as the default device and memory.
SessionEntries session_entries(const OrtSessionOptions* options, Ort::ConstKeyValuePairs offer, bool has_gpu_memory) {
  OrtKeyValuePairs* all = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &all));
  const auto pairs = Ort::KeyValuePairs(all).GetKeyValuePairs();
  SessionEntries entries(pairs.begin(), pairs.end());
  entries.emplace(text(kOptionPrefix, "device_id"), offer.GetValue(has_gpu_memory ? kGpuMemoryKey : kDeviceKey));
  if (has_gpu_memory) entries.emplace(text(kOptionPrefix, "memory"), "gpu");
  return entries;
}

struct Factory : OrtEpFactory {
  static bool has_gpu_memory(const OrtEpFactory* self) { return static_cast<const Factory*>(self)->gpu_memory; }

  bool gpu_memory;

  explicit Factory(std::string_view registration)
      : OrtEpFactory{}, gpu_memory(registration.ends_with(kGpuMemorySuffix)) {
    ort_version_supported = ORT_API_VERSION;
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return kVendor; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return ORTMLX_VERSION; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t count,
                             OrtEpDevice** offers, size_t capacity, size_t* offered) noexcept {
      return guarded(
          [&] { *offered = offer_devices(self, {hardware, count}, {offers, capacity}, has_gpu_memory(self)); });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* offers, size_t,
                  const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** provider) noexcept {
      return guarded([&] {
        const SessionEntries entries =
            session_entries(options, Ort::ConstKeyValuePairs(offers[0]), has_gpu_memory(self));
        *provider = std::make_unique<Provider>(entries, has_gpu_memory(self), logger).release();
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return guarded(
          [&] { *allocator = has_gpu_memory(self) && info != nullptr ? make_gpu_allocator(info) : nullptr; });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept { release_gpu_allocator(allocator); };
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept {
      return guarded([&] { *transfer = has_gpu_memory(self) ? make_gpu_transfer() : nullptr; });
    };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  }
};

}  // namespace
}  // namespace ortmlx::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* CreateEpFactories(const char* registration_name,
                                                                               const OrtApiBase* base,
                                                                               const OrtLogger* /*logger*/,
                                                                               OrtEpFactory** factories,
                                                                               size_t capacity, size_t* count) {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(
        ORT_FAIL, "MLXExecutionProvider needs ONNX Runtime 1.30 or newer. Run: pip install --upgrade onnxruntime");
  }
  Ort::InitApi(api);
  return ortmlx::ort::guarded([&] {
    if (capacity == 0) ortmlx::fail("ONNX Runtime left no room for a factory");
    factories[0] = std::make_unique<ortmlx::ort::Factory>(registration_name).release();
    *count = 1;
  });
}

extern "C" __attribute__((visibility("default"))) OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<ortmlx::ort::Factory*>(factory);
  return nullptr;
}
