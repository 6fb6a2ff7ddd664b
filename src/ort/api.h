// ONNX Runtime's API, and the border at which exceptions become its statuses.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <stdexcept>

namespace ortmlx::ort {

constexpr auto kProviderName = "MLXExecutionProvider";

// Never ORT_EP_FAIL, to which Python responds by running on the CPU provider instead.
template <class Body>
OrtStatus* guarded(Body body) noexcept {
  const auto status = [](OrtErrorCode code, const char* what) { return Ort::GetApi().CreateStatus(code, what); };
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return status(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return status(ORT_FAIL, error.what());
  } catch (...) {
    return status(ORT_FAIL, "MLX raised an unknown exception");
  }
}

}  // namespace ortmlx::ort
