"""Tensors by name from safetensors, torch, NeMo and ONNX files. Torch's are unpickled with `weights_only`."""

import io
import json
import pickle
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray
from ruamel.yaml import YAML

from audiotok.errors import AudiotokError, import_optional, wrap_parser_errors


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], NDArray[Any]]


@contextmanager
def _in_archive(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Nothing is extracted, so no name in the archive can reach the disk."""
    with wrap_parser_errors(path, "a tar archive"), tarfile.open(path) as archive:
        member = next((it for it in archive if it.isfile() and Path(it.name).name == name), None)
        if member is None or (file := archive.extractfile(member)) is None:
            raise AudiotokError(f"{path} has no {name}.")
        yield file


def read_nemo_config(path: Path) -> dict[str, Any]:
    with _in_archive(path, "model_config.yaml") as file, wrap_parser_errors(path, "a NeMo model"):
        return dict(json.loads(json.dumps(YAML(typ="safe", pure=True).load(file), default=str)))


def _as_numpy(tensor: Any) -> NDArray[Any]:
    array: NDArray[Any] = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).detach().numpy()
    return array


def _of_torch(tensors: Iterable[tuple[str, Any]]) -> dict[str, LazyTensor]:
    return {
        name: LazyTensor(tuple(it.shape), str(it.dtype).removeprefix("torch."), partial(_as_numpy, it))
        for name, it in tensors
        if hasattr(it, "shape")
    }


def _safetensors(path: Path) -> dict[str, LazyTensor]:
    from safetensors.torch import load_file

    with wrap_parser_errors(path, "safetensors"):
        return _of_torch(load_file(path).items())  # mapped, not read


def _pickled(path: Path, content: IO[bytes] | None = None) -> dict[str, LazyTensor]:
    import torch

    with wrap_parser_errors(path, "a checkpoint of torch's"):
        try:
            return _of_torch(torch.load(content or path, map_location="cpu", weights_only=True).items())
        except pickle.UnpicklingError as error:
            raise AudiotokError(f"{path} holds more than tensors, and audiotok runs no code from a file.") from error


def _nemo(path: Path) -> dict[str, LazyTensor]:
    with _in_archive(path, "model_weights.ckpt") as file:
        return _pickled(path, io.BytesIO(file.read()))


def _onnx_tensors(path: Path) -> dict[str, Any]:
    onnx = import_optional("onnx", "An ONNX model")
    with wrap_parser_errors(path, "an ONNX graph"):
        graph = onnx.load(path, load_external_data=False).graph
    constants = (node for node in graph.node if node.op_type == "Constant")
    tensors = {node.output[0]: it.t for node in constants for it in node.attribute if it.name == "value"}
    return {it.name: it for it in graph.initializer} | tensors


def onnx_data_files(path: Path) -> list[str]:
    """The files beside a graph that hold some of its tensors."""
    entries = (entry for tensor in _onnx_tensors(path).values() for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise AudiotokError(f"{path} refers to {outside[0]}, which is outside its folder.")
    return names


def _onnx(path: Path) -> dict[str, LazyTensor]:
    onnx = import_optional("onnx", "An ONNX model")

    def read(tensor: Any) -> Any:
        with wrap_parser_errors(path, "an ONNX graph"):
            return onnx.numpy_helper.to_array(tensor, str(path.parent))

    with wrap_parser_errors(path, "an ONNX graph"):
        return {
            name: LazyTensor(tuple(it.dims), onnx.helper.tensor_dtype_to_np_dtype(it.data_type).name, partial(read, it))
            for name, it in _onnx_tensors(path).items()
        }


_READERS: dict[str, Callable[[Path], dict[str, LazyTensor]]] = {
    ".bin": _pickled,
    ".nemo": _nemo,
    ".safetensors": _safetensors,
}


def open_tensors(paths: list[Path]) -> dict[str, LazyTensor]:
    """The tensors of a checkpoint's files."""
    if paths[0].suffix == ".onnx":  # the others are its data
        return _onnx(paths[0])
    return {name: it for path in paths if path.suffix in _READERS for name, it in _READERS[path.suffix](path).items()}
