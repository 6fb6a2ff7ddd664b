"""The models that the tests and the benchmark share: stock architectures, exported by torch."""

import os
import subprocess
import sysconfig
import venv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]

CACHE = Path(os.environ.get("ORTMLX_MODEL_CACHE", Path(__file__).parents[1] / "build" / "models"))
EXPORTERS = ("torchscript", "dynamo")
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
VOCABULARY = 30522
IMAGE = (3, 224, 224)


@dataclass(frozen=True)
class Architecture:
    """How to build a model with random weights, and what it reads."""

    build: Callable[[str], Any]
    # The shape of one example, or nothing for a model that reads tokens.
    example: tuple[int, ...]
    # What ONNX Runtime's transformer optimiser must be told, for the models that it knows.
    heads: int = 0
    width: int = 0
    text_inputs: tuple[str, ...] = TEXT_INPUTS

    @property
    def is_text(self) -> bool:
        return not self.example


def _head_sizes(sizes: dict[str, int]) -> tuple[int, int]:
    return sizes.get("num_attention_heads", 12), sizes.get("hidden_size", 768)


def _bert(**sizes: int) -> Architecture:
    def build(attention: str) -> Any:
        import transformers

        config = transformers.BertConfig(**sizes, attn_implementation=attention)
        return transformers.BertModel(config, add_pooling_layer=False)

    return Architecture(build, (), *_head_sizes(sizes))


def _vit(**sizes: int) -> Architecture:
    def build(attention: str) -> Any:
        import transformers

        config = transformers.ViTConfig(**sizes, num_labels=1000, attn_implementation=attention)
        return transformers.ViTForImageClassification(config)

    return Architecture(build, IMAGE, *_head_sizes(sizes))


def _torchvision(name: str) -> Architecture:
    def build(_: str) -> Any:
        import torch
        import torchvision

        model = torchvision.models.get_model(name)
        # Untrained batch statistics let activations vanish or overflow, so measure real ones.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
                torch.nn.init.uniform_(module.weight, 0.2, 0.6)
                torch.nn.init.normal_(module.bias, 0.0, 0.2)
        with torch.no_grad():
            model.train()(torch.randn(4, 3, 224, 224))
        return model

    return Architecture(build, IMAGE)


def _transformers(model: str, config: str, part: str = "", **settings: Any) -> Callable[[str], Any]:
    def build(attention: str) -> Any:
        import transformers

        whole = getattr(transformers, model)(getattr(transformers, config)(**settings, attn_implementation=attention))
        return getattr(whole, part) if part else whole

    return build


def _detr(attention: str) -> Any:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = _transformers("DetrForObjectDetection", "DetrConfig", backbone_config=backbone)(attention)
    # The frozen batch norms of an untrained backbone would let activations grow without bound.
    for module in model.modules():
        if "FrozenBatchNorm" in type(module).__name__:
            module.weight.fill_(0.5)
    return model


def _unet(_: str) -> Any:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> nn.Module:
        layers = [(nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs)]
        return nn.Sequential(*layers[0], *layers[1])

    class Level(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            self.before, self.after = block(inputs, width), block(2 * width, width)
            inner = Level(width, 2 * width) if width < 256 else block(width, 2 * width)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))

        def forward(self, x: Any) -> Any:
            skip = self.before(x)
            return self.after(torch.cat([skip, self.below(skip)], 1))

    return nn.Sequential(Level(3, 32), nn.Conv2d(32, 2, 1))


_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
ARCHITECTURES = {
    "minilm": _bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "bert": _bert(),
    "vit": _vit(),
    "resnet50": _torchvision("resnet50"),
    "mobilenetv3": _torchvision("mobilenet_v3_large"),
    "convnext": _torchvision("convnext_tiny"),
    "dinov2": Architecture(_transformers("Dinov2Model", "Dinov2Config", hidden_size=384, num_attention_heads=6), IMAGE),
    "t5": Architecture(_transformers("T5EncoderModel", "T5Config"), (), text_inputs=TEXT_INPUTS[:2]),
    "whisper": Architecture(_transformers("WhisperModel", "WhisperConfig", "encoder"), (80, 3000)),
    "unet": Architecture(_unet, IMAGE),
    "detr": Architecture(_detr, (3, 320, 416)),
    "wav2vec2": Architecture(_transformers("Wav2Vec2ForCTC", "Wav2Vec2Config"), (32000,)),
    "bert-tiny": _bert(**_SMALL),
    "vit-tiny": _vit(**_SMALL),
    "resnet18": _torchvision("resnet18"),
}


def torch_model(name: str, precision: str = "fp32", attention: str = "sdpa") -> Any:
    """Return the seeded torch module, which maps the feeds, in order, to one tensor."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            result = self.model(*inputs)
            return result if isinstance(result, torch.Tensor) else result[0]

    torch.manual_seed(0)
    model = FirstOutput(ARCHITECTURES[name].build(attention)).eval()
    return model.half() if precision == "fp16" else model


def feeds(name: str, batch: int, length: int = 128, precision: str = "fp32", seed: int = 0) -> Feeds:
    """Return random inputs. In a batch of texts, every row but the first is padded."""
    rng = np.random.default_rng(seed)
    architecture = ARCHITECTURES[name]
    if not architecture.is_text:
        values = rng.standard_normal((batch, *architecture.example), dtype=np.float32)
        return {"values": values.astype(np.float16 if precision == "fp16" else np.float32)}
    lengths = np.r_[length, rng.integers(1, length + 1, batch - 1)]
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1, VOCABULARY, (batch, length)) * mask
    return dict(zip(architecture.text_inputs, (ids, mask, rng.integers(0, 2, (batch, length))), strict=False))


def exported(name: str, precision: str = "fp32", exporter: str = "torchscript", attention: str = "sdpa") -> Path:
    """Return the path of a stock export with dynamic axes, making it on first use."""
    # The older exporter writes an invalid graph for half-precision SDPA.
    if (precision, exporter) == ("fp16", "torchscript") or not ARCHITECTURES[name].heads:
        attention = "eager"
    path = CACHE / f"{name}-{precision}-{exporter}-{attention}.onnx"
    if path.exists():
        return path
    import torch

    sample = feeds(name, 2, 16, precision)
    axes = {0: "batch", 1: "sequence"} if ARCHITECTURES[name].is_text else {0: "batch"}
    options: dict[str, Any] = (
        {"dynamo": True, "dynamic_shapes": (tuple(axes for _ in sample),), "external_data": False}
        if exporter == "dynamo"
        else {"dynamo": False, "dynamic_axes": dict.fromkeys(sample, axes), "opset_version": 17}
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    torch.onnx.export(
        torch_model(name, precision, attention),
        tuple(torch.from_numpy(value) for value in sample.values()),
        str(partial),
        input_names=list(sample),
        output_names=["output"],
        verbose=False,
        **options,
    )
    return partial.rename(path)


def optimised(name: str, precision: str = "fp32") -> Path:
    """Return the path of an export after ONNX Runtime's offline transformer optimiser."""
    # It recognises attention only in its spelled-out form.
    source = exported(name, precision, attention="eager")
    path = source.with_suffix(".optimised.onnx")
    if path.exists():
        return path
    from onnxruntime.transformers.optimizer import optimize_model

    architecture = ARCHITECTURES[name]
    kind = "bert" if architecture.is_text else "vit"
    model = optimize_model(str(source), kind, architecture.heads, architecture.width, opt_level=0, use_gpu=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    model.save_model_to_file(str(partial))
    return partial.rename(path)


def with_optimum() -> Path:
    """Return the Python of an environment that adds Optimum, and the older transformers that it needs, to this one."""
    environment = CACHE / "optimum"
    python, ready = environment / "bin/python", environment / "ready"
    if not ready.exists():
        venv.create(environment, with_pip=True)
        own_packages = next(environment.glob("lib/python*/site-packages"))
        (own_packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
        install = ["-m", "pip", "install", "--quiet", "--no-warn-conflicts", "optimum-onnx", "sentence-transformers"]
        subprocess.run([python, *install], check=True)
        ready.touch()
    return python


def exported_by_optimum(repository: str) -> Path:
    folder = CACHE / Path(repository).name
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        subprocess.run([with_optimum(), "-m", "optimum.exporters.onnx", "-m", repository, partial], check=True)
        partial.rename(folder)
    return folder


def downloaded(repository: str, file: str) -> Path:
    """Return a file from the Hugging Face hub, or the cache's copy of it for a machine without a network."""
    if (copy := CACHE / repository / file).exists():
        return copy
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def pretrained_minilm(variant: str = "") -> Path:
    return downloaded("Xenova/all-MiniLM-L6-v2", f"onnx/model{variant}.onnx")
