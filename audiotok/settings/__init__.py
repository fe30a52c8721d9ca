"""What every part of a recipe shares: no unknown keys, and paths that start at the recipe's folder."""

import difflib
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from audiotok.io import files


def recipe_folder(info: ValidationInfo) -> str:
    return str((info.context or {}).get("folder", ""))


Name = Annotated[str, Field(min_length=1)]
Location = Annotated[Name, AfterValidator(lambda location, info: files.absolute(location, recipe_folder(info)))]
Share = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if given is None:  # YAML for a key with nothing under it, as in `mel:`
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                [nearest] = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1, cutoff=0)
                raise ValueError(f"unknown key '{key}'; the nearest known one is '{nearest}'")
        return given
