"""Read tensors by name from safetensors, torch, NeMo and ONNX files.

No code from a file is run: torch's files are unpickled with `weights_only`.
"""

import io
import json
import pickle
import tarfile
from collections.abc import Callable, Iterator, Mapping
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
    """A tensor's shape and dtype, and a function that returns its values as a NumPy array."""

    shape: tuple[int, ...]
    dtype: str  # such as "float32"
    read: Callable[[], NDArray[Any]]


@contextmanager
def _open_tar_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Open the first file called `name` in any folder of a tar archive.

    Nothing is extracted to disk, so a malicious path in the archive can do no harm.
    """
    with wrap_parser_errors(path, "a tar archive"), tarfile.open(path) as archive:
        matches = (member for member in archive if member.isfile() and Path(member.name).name == name)
        member = next(matches, None)
        file = None if member is None else archive.extractfile(member)
        if file is None:
            raise AudiotokError(f"{path} has no {name}.")
        yield file


def read_nemo_config(path: Path) -> dict[str, Any]:
    """Return the config in a .nemo archive. A value that JSON cannot hold, such as a date, becomes a string."""
    with _open_tar_member(path, "model_config.yaml") as file, wrap_parser_errors(path, "a NeMo model"):
        config = YAML(typ="safe", pure=True).load(file)
        return dict(json.loads(json.dumps(config, default=str)))


def _torch_to_numpy(tensor: Any) -> NDArray[Any]:
    if "bfloat" in str(tensor.dtype):  # NumPy has no bfloat16
        tensor = tensor.float()
    array: NDArray[Any] = tensor.detach().numpy()
    return array


def _wrap_state_dict(state_dict: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Wrap each torch tensor of a state dict in a `LazyTensor`. Values that are not tensors are left out."""
    tensors = {}
    for name, tensor in state_dict.items():
        if hasattr(tensor, "shape"):
            dtype = str(tensor.dtype).removeprefix("torch.")
            tensors[name] = LazyTensor(tuple(tensor.shape), dtype, partial(_torch_to_numpy, tensor))
    return tensors


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    from safetensors.torch import load_file

    with wrap_parser_errors(path, "safetensors"):
        return _wrap_state_dict(load_file(path))  # the file is memory-mapped, so no values are read yet


def _open_torch_checkpoint(path: Path, content: IO[bytes] | None = None) -> dict[str, LazyTensor]:
    """Return the tensors that `torch.save` wrote. If `content` is given, it is read and `path` only names it."""
    import torch

    with wrap_parser_errors(path, "a checkpoint of torch's"):
        try:
            state_dict = torch.load(content or path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise AudiotokError(f"{path} holds more than tensors, and audiotok runs no code from a file.") from error
        return _wrap_state_dict(state_dict)


def _open_nemo(path: Path) -> dict[str, LazyTensor]:
    """Return the tensors of a .nemo file by name. Such a file is a tar archive that holds a torch checkpoint."""
    with _open_tar_member(path, "model_weights.ckpt") as file:
        return _open_torch_checkpoint(path, io.BytesIO(file.read()))


def _onnx_tensor_protos(path: Path) -> dict[str, Any]:
    """Return the `TensorProto` of each initializer and Constant node of an ONNX graph. No external data is read."""
    onnx = import_optional("onnx", "An ONNX model")
    with wrap_parser_errors(path, "an ONNX graph"):
        graph = onnx.load(path, load_external_data=False).graph

    proto_by_name = {initializer.name: initializer for initializer in graph.initializer}
    for node in graph.node:
        if node.op_type != "Constant":
            continue
        for attribute in node.attribute:
            if attribute.name == "value":
                proto_by_name[node.output[0]] = attribute.t
    return proto_by_name


def onnx_data_files(path: Path) -> list[str]:
    """Return the external data files that hold some of an ONNX graph's tensors, relative to the graph's folder.

    Raise AudiotokError if the graph refers to a file outside that folder.
    """
    locations = set()
    for proto in _onnx_tensor_protos(path).values():
        for entry in proto.external_data:
            if entry.key == "location":
                locations.add(entry.value)

    names = sorted(locations)
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise AudiotokError(f"{path} refers to {name}, which is outside its folder.")
    return names


def _open_onnx(path: Path) -> dict[str, LazyTensor]:
    """Return the tensors of an ONNX graph by name. Values in external data files are read only on demand."""
    onnx = import_optional("onnx", "An ONNX model")

    def read_values(proto: Any) -> Any:
        with wrap_parser_errors(path, "an ONNX graph"):
            return onnx.numpy_helper.to_array(proto, str(path.parent))

    tensors = {}
    with wrap_parser_errors(path, "an ONNX graph"):
        for name, proto in _onnx_tensor_protos(path).items():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name
            tensors[name] = LazyTensor(tuple(proto.dims), dtype, partial(read_values, proto))
    return tensors


_OPENER_BY_SUFFIX: dict[str, Callable[[Path], dict[str, LazyTensor]]] = {
    ".bin": _open_torch_checkpoint,
    ".nemo": _open_nemo,
    ".safetensors": _open_safetensors,
}


def open_tensors(paths: list[Path]) -> dict[str, LazyTensor]:
    """Return all tensors in a model's files, by name. Files that hold no weights, such as config.json, are skipped."""
    if paths[0].suffix == ".onnx":  # any other paths are the graph's external data files
        return _open_onnx(paths[0])

    tensors: dict[str, LazyTensor] = {}
    for path in paths:
        if open_file := _OPENER_BY_SUFFIX.get(path.suffix):
            tensors.update(open_file(path))
    return tensors
