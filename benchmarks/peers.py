"""The ways to run a model that the benchmark compares. Each takes host arrays and returns a host array."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort

import models

Runner = Callable[[models.Feeds], np.ndarray]
Provider = tuple[str, dict[str, str]]


def default_device() -> str:
    return "gpu" if shutil.which("nvidia-smi") else "cpu"


def our_provider(device: str) -> Provider:
    """Return this provider, with default options."""
    import onnxruntime_ep_mlx

    onnxruntime_ep_mlx.register_execution_provider_library()
    return onnxruntime_ep_mlx.EP_NAME, {"device": device}


def their_provider(device: str) -> Provider:
    """Return ONNX Runtime's own provider as it comes, but with TF32 off like everyone's."""
    if device == "cpu":
        return "CPUExecutionProvider", {}
    ort.set_default_logger_severity(4)
    ort.preload_dlls()
    return "CUDAExecutionProvider", {"use_tf32": "0"}


def device_megabytes() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query)) if shutil.which(query[0]) else 0


def host_megabytes() -> float:
    """Return the resident memory of this process, without mapped files, on Linux."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def open_session(model: Path | bytes, provider: Provider, **dimensions: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = cores()
    for name, size in dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)
    if provider[0] not in session.get_providers():
        raise RuntimeError(f"{provider[0]} did not load")
    return session


@dataclass(frozen=True)
class Case:
    model: str
    precision: str
    batch: int
    length: int

    def __str__(self) -> str:
        is_text = models.ARCHITECTURES[self.model].is_text
        return f"{self.model} {self.precision} {self.batch}" + f"x{self.length}" * is_text

    def feeds(self, seed: int = 0) -> models.Feeds:
        return models.feeds(self.model, self.batch, self.length, self.precision, seed)

    def path(self) -> Path:
        return models.exported(self.model, self.precision)


class Peer:
    """Making one imports its libraries and does its offline work, which no figure includes."""

    takes_any_shape = True

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device

    def load(self) -> Runner:
        raise NotImplementedError


class OnnxRuntime(Peer):
    """ONNX Runtime's own provider for the device."""

    choose_provider = staticmethod(their_provider)

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case, device)
        self.path, self.provider = case.path(), self.choose_provider(device)

    def load(self) -> Runner:
        session = open_session(self.path, self.provider)
        return lambda feeds: session.run(None, feeds)[0]


class Mlx(OnnxRuntime):
    choose_provider = staticmethod(our_provider)


class TunedOnnxRuntime(OnnxRuntime):
    """The CUDA provider with the transformer optimiser, fixed shapes, channels last, IOBinding and a CUDA graph."""

    takes_any_shape = False

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case, device)
        self.provider[1].update(enable_cuda_graph="1", prefer_nhwc="1")
        if models.ARCHITECTURES[case.model].heads:
            self.path = models.optimised(case.model, case.precision)

    def load(self) -> Runner:
        session = open_session(self.path, self.provider, batch=self.case.batch, sequence=self.case.length)
        types = {value.name: value.type for value in session.get_inputs()}
        sample = self.case.feeds()
        dtypes = {name: np.int32 if types[name] == "tensor(int32)" else value.dtype for name, value in sample.items()}
        binding = session.io_binding()
        inputs = {}
        for name, value in sample.items():
            inputs[name] = ort.OrtValue.ortvalue_from_numpy(value.astype(dtypes[name]), "cuda", 0)
            binding.bind_ortvalue_input(name, inputs[name])
        binding.bind_output("output", "cuda")

        def run(feeds: models.Feeds) -> np.ndarray:
            for name, value in feeds.items():
                inputs[name].update_inplace(value.astype(dtypes[name], copy=False))
            session.run_with_iobinding(binding)
            return binding.get_outputs()[0].numpy()

        return run


class CompiledTorch(Peer):
    """torch.compile with CUDA graphs. Compiling counts as offline work."""

    takes_any_shape = False

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case, device)
        import torch

        torch.backends.cudnn.allow_tf32 = False
        model = models.torch_model(case.model, case.precision).cuda().to(memory_format=torch.channels_last)
        compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)

        @torch.no_grad()
        def run(feeds: models.Feeds) -> np.ndarray:
            return compiled(*(torch.from_numpy(value).cuda() for value in feeds.values())).cpu().numpy()

        for _ in range(3):
            run(case.feeds())
        self.run = run

    def load(self) -> Runner:
        return self.run


PEERS: dict[str, type[Peer]] = {"mlx": Mlx, "ort": OnnxRuntime, "ort-tuned": TunedOnnxRuntime, "torch": CompiledTorch}


def present(device: str) -> list[str]:
    """Return the names of the peers that can run on a device here."""
    if device == "cpu":
        return ["mlx", "ort"]
    has_cuda_provider = "CUDAExecutionProvider" in ort.get_available_providers()
    return ["mlx"] + ["ort", "ort-tuned"] * has_cuda_provider + ["torch"] * (default_device() == "gpu")
