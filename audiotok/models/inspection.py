"""Read one tensor from a model's files by name, without building the model."""

import difflib
import os
from typing import Any

from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.tensors import LazyTensor, open_tensors
from audiotok.recipe.hub_names import resolve_path_or_name


def pick_tensor(tensors: dict[str, LazyTensor], name: str) -> LazyTensor:
    """Return the tensor with this name, or raise an error that suggests the most similar names."""
    if name not in tensors:
        similar_names = difflib.get_close_matches(name, tensors, n=3, cutoff=0)
        suggestions = ", ".join(similar_names) or "none"
        raise AudiotokError(f"The model has no tensor '{name}'. The nearest are: {suggestions}.")
    return tensors[name]


def read_tensor(model: str | os.PathLike[str], name: str, revision: str | None = None) -> NDArray[Any]:
    """Return one tensor of an ONNX, safetensors or `.nemo` model as a NumPy array.

    `model` is a name on the Hugging Face hub, a folder or a file. A bfloat16 tensor in one of torch's formats is
    returned as float32.
    """
    checkpoint = find_checkpoint(resolve_path_or_name(model), revision)
    tensors = open_tensors(checkpoint.paths())
    return pick_tensor(tensors, name).read()
