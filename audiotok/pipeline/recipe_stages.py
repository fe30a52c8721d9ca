"""The `stages` part of a recipe."""

from typing import Any

from pydantic import ValidationError, ValidationInfo

from audiotok.errors import AudiotokError
from audiotok.recipe import check_key
from audiotok.stages.base import StageSettings
from audiotok.stages.registry import check_stage_name, stage_kinds


class RecipeStages(dict[str, StageSettings]):
    """Each entry's settings by its name, in the order of their columns. A kind's name also serves as an attribute."""

    def __getattr__(self, name: str) -> StageSettings | None:
        if name not in self and name not in stage_kinds():
            raise AttributeError(name)
        return self.get(name)


def parse_stages(given: dict[str, Any], info: ValidationInfo) -> RecipeStages:
    if "plugins" not in info.data:  # one failed, and has said so
        return RecipeStages()
    stages = {}
    for name, keys in given.items():
        kind = keys.get("kind") or name if isinstance(keys, dict) else name
        try:
            check_key(str(kind), stage_kinds())
            check_stage_name(name)
            stages[name] = stage_kinds()[kind].model_validate(keys, context=info.context)
        except ValidationError as error:
            faults: list[Any] = [fault | {"loc": (name, *fault["loc"])} for fault in error.errors()]
            raise ValidationError.from_exception_data(error.title, faults) from None
        except ValueError as error:
            raise ValueError(f"{error}. A stage under a name of your own needs a `kind`") from None
        except AudiotokError as error:
            raise ValueError(str(error)) from None
    # Not as they were typed, so that reordering a recipe changes no version.
    return RecipeStages(sorted(stages.items(), key=lambda it: (it[1].order, (it[1].kind or it[0]) != it[0], it[0])))
