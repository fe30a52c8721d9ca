"""What every part of a recipe shares: no unknown keys, and paths that start at the recipe's folder."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from audiotok.io import files


def recipe_folder(info: ValidationInfo) -> str:
    return str((info.context or {}).get("folder", ""))


Name = Annotated[str, Field(min_length=1)]
Location = Annotated[Name, AfterValidator(lambda location, info: files.absolute(location, recipe_folder(info)))]
Share = Annotated[float, Field(ge=0, le=1)]


def check_key(key: object, known: Collection[str]) -> None:
    if key not in known:
        [nearest] = difflib.get_close_matches(str(key).lower(), known, n=1, cutoff=0)
        raise ValueError(f"unknown key '{key}'; the nearest known one is '{nearest}'")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if given is None:  # YAML for a key with nothing under it, as in `mel:`
            return {}
        for key in given if isinstance(given, dict) and cls.model_config["extra"] == "forbid" else ():
            check_key(key, [field.alias or name for name, field in cls.model_fields.items()])
        return given
