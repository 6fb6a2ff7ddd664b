"""An ONNX Runtime execution provider that runs whole models on MLX."""

import threading
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING

from ._installation import DISTRIBUTION, load_mlx, plugin_path

if TYPE_CHECKING:
    import onnxruntime

__all__ = [
    "EP_NAME",
    "append_to_session_options",
    "default_device",
    "ep_name",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "library_path",
    "register_execution_provider_library",
    "vendor",
    "version",
]

EP_NAME = "MLXExecutionProvider"

_HOST_MEMORY_KEY, _GPU_MEMORY_KEY = "cuda_device_id", "gpu_memory"
_registration = threading.Lock()


def ep_name() -> str:
    """Return the name by which sessions select the provider."""
    return EP_NAME


def get_ep_names() -> list[str]:
    """Return the names of all providers in the library."""
    return [EP_NAME]


def version() -> str:
    """Return the version of this package."""
    return metadata.version(DISTRIBUTION)


def vendor() -> str:
    """Return the vendor that ONNX Runtime lists for the provider."""
    return DISTRIBUTION


def library_path() -> str:
    """Return the path of the plugin library, having checked that it can be loaded."""
    load_mlx()
    return str(plugin_path())


def default_device() -> str:
    """Return what the option device=auto stands for in this installation: "gpu" or "cpu"."""
    return "cpu" if load_mlx() == "mlx-cpu" else "gpu"


get_ep_name = ep_name
get_library_path = library_path


def _devices(key: str) -> list["onnxruntime.OrtEpDevice"]:
    import onnxruntime

    return [
        device for device in onnxruntime.get_ep_devices() if device.ep_name == EP_NAME and key in device.ep_metadata
    ]


def _register(name: str, key: str) -> list["onnxruntime.OrtEpDevice"]:
    """Return the devices whose metadata has `key`, which a registration under `name` offers."""
    path = library_path()
    import onnxruntime

    with _registration:
        if not _devices(key):
            onnxruntime.register_execution_provider_library(name, path)
    return _devices(key)


def register_execution_provider_library(registration_name: str = EP_NAME) -> None:
    """Make the provider available to ONNX Runtime. Calling this again does nothing."""
    _register(registration_name, _HOST_MEMORY_KEY)


def append_to_session_options(
    session_options: "onnxruntime.SessionOptions", provider_options: Mapping[str, object] | None = None
) -> None:
    """Register the provider if need be, and add it to `session_options`."""
    options = {key: str(value) for key, value in (provider_options or {}).items()}
    # First in any case, since ONNX Runtime takes the first device of a name.
    devices = _register(EP_NAME, _HOST_MEMORY_KEY)
    if options.get("memory") == "gpu":
        wanted = options.get("device_id", "0")
        with_memory = _register(f"{EP_NAME}.gpu-memory", _GPU_MEMORY_KEY)
        devices = [device for device in with_memory if device.ep_metadata[_GPU_MEMORY_KEY] == wanted]
        if not devices:
            raise ValueError(f"with memory=gpu, device_id must be below {len(with_memory)}, not {wanted}")
    session_options.add_provider_for_devices(devices[:1], options)
