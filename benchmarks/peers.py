"""The ways to run a model that the benchmark compares. Each takes host arrays and returns a host array."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import models

Runner = Callable[[models.Feeds], np.ndarray]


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
    """ONNX Runtime's own provider for the device, as it comes, but with TF32 off like everyone's."""

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case, device)
        import onnxruntime

        self.ort, self.path, self.provider = onnxruntime, case.path(), self.choose_provider()

    def choose_provider(self) -> tuple[str, dict[str, str]]:
        if self.device == "cpu":
            return "CPUExecutionProvider", {}
        self.ort.preload_dlls()
        return "CUDAExecutionProvider", {"use_tf32": "0"}

    def session(self, dimensions: dict[str, int]) -> Any:
        options = self.ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
        for name, size in dimensions.items():
            options.add_free_dimension_override_by_name(name, size)
        session = self.ort.InferenceSession(str(self.path), options, providers=[self.provider], enable_fallback=0)
        if self.provider[0] not in session.get_providers():
            raise RuntimeError(f"{self.provider[0]} did not load")
        return session

    def load(self) -> Runner:
        session = self.session({})
        return lambda feeds: session.run(None, feeds)[0]


class Mlx(OnnxRuntime):
    """This provider, with default options."""

    def choose_provider(self) -> tuple[str, dict[str, str]]:
        import onnxruntime_ep_mlx

        onnxruntime_ep_mlx.register_execution_provider_library()
        return onnxruntime_ep_mlx.EP_NAME, {"device": self.device}


class TunedOnnxRuntime(OnnxRuntime):
    """The CUDA provider with the transformer optimiser, fixed shapes, channels last, IOBinding and a CUDA graph."""

    takes_any_shape = False

    def __init__(self, case: Case, device: str) -> None:
        super().__init__(case, device)
        self.provider[1].update(enable_cuda_graph="1", prefer_nhwc="1")
        architecture = models.ARCHITECTURES[case.model]
        if not architecture.heads:
            return
        # The optimiser recognises attention only in its spelled-out form.
        source = models.exported(case.model, case.precision, attention="eager")
        self.path = source.with_suffix(".optimised.onnx")
        if not self.path.exists():
            from onnxruntime.transformers.optimizer import optimize_model

            kind = "bert" if architecture.is_text else "vit"
            model = optimize_model(str(source), kind, architecture.heads, architecture.width, opt_level=0, use_gpu=True)
            partial = self.path.with_suffix(f".{os.getpid()}.partial")
            model.save_model_to_file(str(partial))
            partial.rename(self.path)

    def load(self) -> Runner:
        session = self.session({"batch": self.case.batch, "sequence": self.case.length})
        types = {value.name: value.type for value in session.get_inputs()}
        sample = self.case.feeds()
        dtypes = {name: np.int32 if types[name] == "tensor(int32)" else value.dtype for name, value in sample.items()}
        binding = session.io_binding()
        inputs = {}
        for name, value in sample.items():
            inputs[name] = self.ort.OrtValue.ortvalue_from_numpy(value.astype(dtypes[name]), "cuda", 0)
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
    import onnxruntime

    has_cuda_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return ["mlx"] + ["ort", "ort-tuned"] * has_cuda_provider + ["torch"] * bool(shutil.which("nvidia-smi"))
