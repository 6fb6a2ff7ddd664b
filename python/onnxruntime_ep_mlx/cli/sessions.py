"""Opens models and sessions, and reads what the provider reports about them."""

import json
import mmap
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from .. import EP_NAME, append_to_session_options

Report = dict[str, Any]
Progress = Callable[[str], None]
CPU = "CPUExecutionProvider"


def read_model(path: Path) -> onnx.ModelProto:
    """Return the model without its external data, or raise an error that names the cause."""
    try:
        with path.open("rb") as opened:
            content = mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b""
    except OSError as error:
        raise ValueError(error.strerror) from error
    if content[:64].startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer, not the model. Run: git lfs pull")
    try:
        model = onnx.ModelProto()
        model.ParseFromString(memoryview(content))
    except DecodeError as error:
        raise ValueError("the file is truncated, or is not an ONNX model") from error
    if not model.graph.output or not model.opset_import:
        raise ValueError("the file is empty or truncated, or is not an ONNX model")
    for stored in (ExternalDataInfo(tensor) for tensor in model.graph.initializer if uses_external_data(tensor)):
        file = path.parent / stored.location
        if not file.is_file():
            raise ValueError(f"its external data {file} is missing")
        if file.stat().st_size < (stored.offset or 0) + (stored.length or 0):
            raise ValueError(f"its external data {file} is truncated")
    return model


def open_session(
    model: Path | onnx.ModelProto, provider: str, options: Mapping[str, str], folder: Path | None = None
) -> ort.InferenceSession:
    """`options` apply only to this provider. `folder` holds the external data of a model in memory."""
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    if folder:
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
    source = model if isinstance(model, Path) else model.SerializeToString()
    if provider == EP_NAME:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        append_to_session_options(settings, options)
        return ort.InferenceSession(source, settings, enable_fallback=0)
    if provider == "CUDAExecutionProvider":
        ort.preload_dlls()
    session = ort.InferenceSession(source, settings, providers=[provider], enable_fallback=0)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not load")
    return session


@contextmanager
def traced(path: Path, options: Mapping[str, str]) -> Iterator[tuple[ort.InferenceSession, Callable[[], list[Report]]]]:
    """Give a session, and a function that returns the events of its timeline so far."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "trace.json"
        session = open_session(path, EP_NAME, {**options, "trace": str(file)})
        yield session, lambda: [event for event in json.loads(file.read_bytes()) if "cat" in event]
