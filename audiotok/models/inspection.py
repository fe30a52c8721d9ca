"""Look inside a model's files."""

import difflib
import os
from typing import Any

from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.tensors import LazyTensor, open_tensors
from audiotok.recipe.hub_names import resolve_path_or_name


def pick_tensor(tensors: dict[str, LazyTensor], name: str) -> LazyTensor:
    if name not in tensors:
        nearest = difflib.get_close_matches(name, tensors, n=3, cutoff=0)
        raise AudiotokError(f"The model has no tensor '{name}'. The nearest are: {', '.join(nearest) or 'none'}.")
    return tensors[name]


def read_tensor(model: str | os.PathLike[str], name: str, revision: str | None = None) -> NDArray[Any]:
    """Fetch one tensor of an ONNX, safetensors or `.nemo` model. bfloat16 from torch's formats comes as float32."""
    return pick_tensor(open_tensors(find_checkpoint(resolve_path_or_name(model), revision).paths()), name).read()
