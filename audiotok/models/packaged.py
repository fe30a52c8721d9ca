"""Find small models that ship inside their authors' Python packages, and open ONNX models with onnxruntime."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError, import_optional

_LOG_ONLY_FATAL_ERRORS = 4  # a severity level of onnxruntime


def packaged_file(package: str, name: str, extra: str) -> Path:
    """Return the path of a file inside an installed package. `extra` is the audiotok extra that installs the package.

    The package is not imported, so that planning a run stays fast.
    """
    spec = find_spec(package)
    if spec and spec.origin:
        path = Path(spec.origin).parent / name
        if path.is_file():
            return path
    raise AudiotokError(
        f"This recipe needs {package}, which is missing or too old. In audiotok's folder: pip install '.[{extra}]'"
    )


def onnx_session(path: Path, device: str = "cpu") -> Any:
    """Return a single-threaded onnxruntime session. It runs on the CPU if onnxruntime has no support for CUDA."""
    onnxruntime = import_optional("onnxruntime", "An ONNX model")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # With one thread, the order of floating-point sums does not depend on the number of cores.
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS

    providers: list[object] = ["CPUExecutionProvider"]
    if device.startswith("cuda") and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # without this, it does not find the CUDA libraries that pip installed
        providers.insert(0, ("CUDAExecutionProvider", _cuda_options(device)))
    try:
        return onnxruntime.InferenceSession(path, options, providers=providers)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise AudiotokError(f"onnxruntime cannot load {path}: {error}") from error


def _cuda_options(device: str) -> dict[str, object]:
    """Return provider options for a device such as "cuda:1": full float32, and a fixed convolution algorithm."""
    _, _, gpu_index = device.partition(":")
    return {"device_id": int(gpu_index or 0), "use_tf32": 0, "cudnn_conv_algo_search": "DEFAULT"}
