"""Small models that come inside their makers' Python packages."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError, import_optional


def packaged_file(package: str, name: str, extra: str) -> Path:
    """Found without importing the package, so that planning stays quick."""
    spec = find_spec(package)
    if not (spec and spec.origin and (path := Path(spec.origin).parent / name).is_file()):
        raise AudiotokError(
            f"This recipe needs {package}, which is missing or too old. In audiotok's folder: pip install '.[{extra}]'"
        )
    return path


def onnx_session(path: Path, device: str = "cpu") -> Any:
    runtime = import_optional("onnxruntime", "An ONNX model")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # so that no sum depends on the core count
    options.log_severity_level = 4
    providers: list[object] = ["CPUExecutionProvider"]
    if device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers():
        runtime.preload_dlls()  # or it does not find the CUDA libraries that pip installed
        exact = {"use_tf32": 0, "cudnn_conv_algo_search": "DEFAULT"}
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0), **exact}))
    try:
        return runtime.InferenceSession(path, options, providers=providers)
    except Exception as error:  # onnxruntime's errors share no narrower class
        raise AudiotokError(f"onnxruntime cannot load {path}: {error}") from error
