"""A model or dataset is named by a path, or by its name on the Hugging Face hub."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator

from audiotok.io import files
from audiotok.recipe import Name, recipe_folder

BUILT_IN_CODEC = "dmel"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def resolve_path_or_name(given: str | os.PathLike[str], folder: str = "") -> str:
    """Give an absolute path, unless it is spelled like a name on the hub and nothing is at that path."""
    path = files.absolute(given, folder)
    is_name = isinstance(given, str) and _HUB_NAME.fullmatch(given) and not given.endswith((".nemo", ".onnx"))
    return str(given) if given == BUILT_IN_CODEC or (is_name and not os.path.exists(path)) else path


PathOrName = Annotated[Name, AfterValidator(lambda given, info: resolve_path_or_name(given, recipe_folder(info)))]
