"""Decide whether a model or dataset is given as a path or as a name on the Hugging Face hub."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo

from audiotok.io import files
from audiotok.recipe import Name, recipe_folder

BUILT_IN_CODEC = "dmel"  # this codec has no model files
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")  # "name" or "owner/name"
_GRAPH_ON_HUB = re.compile(r"\w[\w.-]*(/[\w.-]+){2,}\.onnx")  # "owner/name/path.onnx"
_MODEL_FILE_SUFFIXES = (".nemo", ".onnx")


def resolve_path_or_name(path_or_name: str | os.PathLike[str], folder: str = "") -> str:
    """Return a name on the hub unchanged, and return a path as an absolute path that starts at `folder`.

    A string counts as a name if it has the form of one and no file or folder exists at that path. The built-in codec's
    name is never a path.
    """
    absolute_path = files.absolute(path_or_name, folder)
    if not isinstance(path_or_name, str):  # A Path object is never a name.
        return absolute_path
    if path_or_name == BUILT_IN_CODEC:
        return path_or_name
    looks_like_hub_name = _HUB_NAME.fullmatch(path_or_name) and not path_or_name.endswith(_MODEL_FILE_SUFFIXES)
    if looks_like_hub_name and not os.path.exists(absolute_path):
        return path_or_name
    return absolute_path


def _resolve_in_recipe_folder(path_or_name: str, info: ValidationInfo) -> str:
    return resolve_path_or_name(path_or_name, recipe_folder(info))


def _resolve_graph(path_or_name: str, info: ValidationInfo) -> str:
    """Resolve the name of an ONNX model, which may be a file on the hub, as in "owner/name/model.onnx".

    Such a name is a local path instead if the recipe's folder has an entry called "owner".
    """
    first_folder = files.absolute(path_or_name.partition("/")[0], recipe_folder(info))
    if _GRAPH_ON_HUB.fullmatch(path_or_name) and not os.path.exists(first_folder):
        return path_or_name
    return _resolve_in_recipe_folder(path_or_name, info)


PathOrName = Annotated[Name, AfterValidator(_resolve_in_recipe_folder)]
GraphPathOrName = Annotated[Name, AfterValidator(_resolve_graph)]  # an ONNX model
