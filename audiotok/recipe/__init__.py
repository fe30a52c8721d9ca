"""The schema of a recipe, which is the YAML file (or dict) that says what a run reads, computes and writes.

This module holds what all sections of a recipe share: unknown keys are refused, and relative paths start at the
recipe's folder. The `Recipe` class that combines the sections is in `audiotok.pipeline.recipe`.
"""

import difflib
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from audiotok.io import files


def recipe_folder(info: ValidationInfo) -> str:
    """Return the folder of the recipe that pydantic is validating, or "" if the context names none."""
    context = info.context or {}
    return str(context.get("folder", ""))


def _resolve_location(location: str, info: ValidationInfo) -> str:
    """Make a path absolute, starting from the recipe's folder. A URI is already absolute."""
    return files.absolute(location, recipe_folder(info))


Name = Annotated[str, Field(min_length=1)]  # any string that is not empty
Location = Annotated[Name, AfterValidator(_resolve_location)]  # a path or URI, made absolute when it is validated
Share = Annotated[float, Field(ge=0, le=1)]  # a fraction of the whole


def check_key(key: object, known: Collection[str]) -> None:
    """Raise ValueError if `key` is not one of the `known` keys, and suggest the most similar one."""
    if key not in known:
        [nearest] = difflib.get_close_matches(str(key).lower(), known, n=1, cutoff=0)  # Any key is close enough.
        raise ValueError(f"unknown key '{key}'; the nearest known one is '{nearest}'")


def parse_yaml_text(section: Any, example: str) -> Any:
    """Parse a section that is given as YAML text, as in a command's `--option select={...}`.

    A section that is not text is returned unchanged. `example` is a valid section, for the error's message.
    """
    if not isinstance(section, str):
        return section
    try:
        return YAML(typ="safe", pure=True).load(section)
    except YAMLError:
        raise ValueError(f"should be like {example}") from None


class Settings(BaseModel):
    """The base class for a section of a recipe. It is immutable, and it refuses unknown keys with a suggestion."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, section: Any) -> Any:
        """Raise ValueError if a section has an unknown key, unless the subclass allows those. Read None as {}."""
        if section is None:  # YAML gives None for a key with nothing under it, as in `mel:`
            return {}
        if isinstance(section, dict) and cls.model_config["extra"] == "forbid":
            known_keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in section:
                check_key(key, known_keys)
        return section
