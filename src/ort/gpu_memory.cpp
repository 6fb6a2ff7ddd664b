#include "ort/gpu_memory.h"

#include <mutex>

#include "runtime/devices.h"

namespace ortmlx::ort {
namespace {

constexpr uint32_t kNvidia = 0x10DE;

bool is_host(const OrtMemoryDevice* device) {
  return Ort::GetEpApi().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         Ort::GetEpApi().MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

bool is_nvidia(const OrtMemoryDevice* device) {
  return !is_host(device) && Ort::GetEpApi().MemoryDevice_GetVendorId(device) == kNvidia;
}

struct Allocator : OrtAllocator {
  explicit Allocator(const OrtMemoryInfo* described)
      : OrtAllocator{}, info(described), device_id(Ort::ConstMemoryInfo(described).GetDeviceId()) {
    version = ORT_API_VERSION;
    // ONNX Runtime's C++ code calls this, and turns an exception into an error of the call in hand.
    Alloc = [](OrtAllocator* self, size_t size) {
      return cuda_module().allocate(static_cast<Allocator*>(self)->device_id, size);
    };
    Free = [](OrtAllocator* self, void* memory) {
      if (memory != nullptr) cuda_module().release(static_cast<Allocator*>(self)->device_id, memory);
    };
    Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info; };
  }

  const OrtMemoryInfo* info;
  int device_id;
};

}  // namespace

const OrtMemoryInfo* gpu_memory_info(int device_id) {
  static std::mutex mutex;
  static auto& infos = *std::make_unique<std::map<int, OrtMemoryInfo*>>().release();
  const std::lock_guard lock(mutex);
  OrtMemoryInfo*& info = infos[device_id];
  // Python describes devices with an alignment of 0, and two that differ in it are not the same device.
  if (info == nullptr) {
    Ort::ThrowOnError(Ort::GetApi().CreateMemoryInfo_V2("MLX GPU", OrtMemoryInfoDeviceType_GPU, kNvidia, device_id,
                                                        OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &info));
  }
  return info;
}

OrtAllocator* make_gpu_allocator(const OrtMemoryInfo* info) {
  return std::make_unique<Allocator>(gpu_memory_info(Ort::ConstMemoryInfo(info).GetDeviceId())).release();
}

void release_gpu_allocator(OrtAllocator* allocator) { delete static_cast<Allocator*>(allocator); }

OrtDataTransferImpl* make_gpu_transfer() {
  auto transfer = std::make_unique<OrtDataTransferImpl>();
  transfer->ort_version_supported = ORT_API_VERSION;
  transfer->Release = [](OrtDataTransferImpl* self) noexcept { delete self; };
  transfer->CanCopy = [](const OrtDataTransferImpl*, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
    return (is_nvidia(from) && (is_nvidia(to) || is_host(to))) || (is_host(from) && is_nvidia(to));
  };
  transfer->CopyTensors = [](OrtDataTransferImpl*, const OrtValue** sources, OrtValue** targets, OrtSyncStream**,
                             size_t count) noexcept {
    return guarded([&] {
      for (size_t i = 0; i < count; ++i) {
        const Ort::ConstValue source(sources[i]);
        cuda_module().copy(Ort::UnownedValue(targets[i]).GetTensorMutableRawData(), source.GetTensorRawData(),
                           source.GetTensorSizeInBytes());
      }
    });
  };
  return transfer.release();
}

bool is_on_gpu(const OrtValue* tensor, int device_id) {
  const OrtMemoryDevice* device = Ort::GetEpApi().Value_GetMemoryDevice(tensor);
  if (device == nullptr || is_host(device)) return false;
  const auto id = static_cast<int>(Ort::GetEpApi().MemoryDevice_GetDeviceId(device));
  if (!is_nvidia(device) || id != device_id) {
    reject("a tensor is neither in host memory nor on NVIDIA GPU ", device_id, ", but on device ", id, " of vendor ",
           Ort::GetEpApi().MemoryDevice_GetVendorId(device));
  }
  return true;
}

}  // namespace ortmlx::ort
