// The plugin's two entry points, and the factory that offers the provider to ONNX Runtime.
#include "ort/provider.h"

namespace ortmlx::ort {
namespace {

constexpr auto kVendor = "onnxruntime-ep-mlx-cpp";

// Python selects an offer by matching the device_id option against this metadata key.
constexpr auto kDeviceKey = "cuda_device_id";

// The provider takes host tensors, and containers often hide GPUs from ONNX Runtime, so every offer sits
// on the CPU entry. Counting the GPUs would start the driver, which a process that will fork cannot
// afford, so each slot offers one device_id and a session finds out whether it exists.
size_t offer_devices(OrtEpFactory* factory, std::span<const OrtHardwareDevice* const> hardware,
                     std::span<OrtEpDevice*> offers) {
  const auto cpu = std::ranges::find_if(hardware, [](const OrtHardwareDevice* device) {
    return Ort::ConstHardwareDevice(device).Type() == OrtHardwareDeviceType_CPU;
  });
  if (cpu == hardware.end()) return 0;
  for (size_t id = 0; id < offers.size(); ++id) {
    Ort::KeyValuePairs metadata;
    metadata.Add(kDeviceKey, std::to_string(id).c_str());
    Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(factory, *cpu, metadata, nullptr, &offers[id]));
  }
  return offers.size();
}

// The session's entries for this provider, with the first selected offer as the default device_id.
OptionEntries option_entries(const OrtSessionOptions* options, Ort::ConstKeyValuePairs offer) {
  constexpr std::string_view kPrefix = "ep.mlxexecutionprovider.";
  OrtKeyValuePairs* all = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &all));
  OptionEntries entries;
  for (const auto& [key, value] : Ort::KeyValuePairs(all).GetKeyValuePairs()) {
    if (key.starts_with(kPrefix)) entries.emplace(key.substr(kPrefix.size()), value);
  }
  entries.emplace("device_id", offer.GetValue(kDeviceKey));
  return entries;
}

struct Factory : OrtEpFactory {
  Factory() : OrtEpFactory{} {
    ort_version_supported = ORT_API_VERSION;
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return kVendor; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return ORTMLX_VERSION; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t count,
                             OrtEpDevice** offers, size_t capacity, size_t* offered) noexcept {
      return guarded([&] { *offered = offer_devices(self, {hardware, count}, {offers, capacity}); });
    };
    CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* offers, size_t,
                  const OrtSessionOptions* options, const OrtLogger* logger, OrtEp** provider) noexcept {
      return guarded([&] {
        *provider =
            std::make_unique<Provider>(option_entries(options, Ort::ConstKeyValuePairs(offers[0])), logger).release();
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept -> OrtStatus* {
      *allocator = nullptr;
      return nullptr;
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = nullptr;
      return nullptr;
    };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  }
};

}  // namespace
}  // namespace ortmlx::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* CreateEpFactories(const char* /*registration_name*/,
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
    factories[0] = std::make_unique<ortmlx::ort::Factory>().release();
    *count = 1;
  });
}

extern "C" __attribute__((visibility("default"))) OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<ortmlx::ort::Factory*>(factory);
  return nullptr;
}
