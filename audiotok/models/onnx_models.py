"""Find a model that is one ONNX graph, and warn if onnxruntime cannot run it on the GPU.

A `model` is an absolute path of a file or a folder, a repository on the Hugging Face hub as `owner/name`, or one file
of a repository as `owner/name/path.onnx`.
"""

import os
from typing import Any

from audiotok.errors import AudiotokError, import_optional
from audiotok.models.checkpoints import Checkpoint, find_graph_checkpoint
from audiotok.models.model_files import ModelUnavailable, fetch_model_file, missing_file_error

_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


def find_onnx_model(model: str, revision: str | None, advice: str) -> Checkpoint:
    """Download and hash a graph. If that fails, the error ends with `advice`, which says how to get the model."""
    try:
        folder, file_name = _locate_graph(model, revision)
        if not file_name.endswith(".onnx"):
            raise ModelUnavailable(f"{model} is not an .onnx file.")
        return find_graph_checkpoint(folder, file_name, revision)
    except AudiotokError as error:
        raise ModelUnavailable(f"{error} {advice}") from error
    except ConnectionError as error:
        raise ConnectionError(f"{error} {advice}") from error


def _locate_graph(model: str, revision: str | None) -> tuple[str, str]:
    """Return the folder or repository that holds the graph, and the graph's path inside it."""
    if os.path.isabs(model) and not os.path.isdir(model):
        if not os.path.isfile(model):
            raise ModelUnavailable(f"There is no model at {model}.")
        return os.path.split(model)
    if not os.path.isabs(model) and model.count("/") >= 2:
        owner, name, file_name = model.split("/", 2)
        return f"{owner}/{name}", file_name
    for file_name in _USUAL_FILES:
        if fetch_model_file(model, file_name, revision):
            return model, file_name
    raise missing_file_error(model, " or ".join(_USUAL_FILES))


def onnxruntime_has_cuda() -> bool:
    """Return True if the installed onnxruntime is the build for CUDA, which the `onnx-gpu` extra brings."""
    return "CUDAExecutionProvider" in import_optional("onnxruntime", "An ONNX model").get_available_providers()


def cpu_fallback_warnings(session: Any, device: str, model: str) -> list[str]:
    """Return a warning if `device` is a GPU, and the onnxruntime session runs on the CPU."""
    if device == "cpu" or "CUDAExecutionProvider" in session.get_providers():
        return []
    return [
        f"onnxruntime cannot use {device}, so {model} runs on one CPU core for each GPU. "
        "Install the onnx-gpu extra in place of onnx, or set `device: cpu` to use every core."
    ]
