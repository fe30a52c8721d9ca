"""Validate the `stages` section of a recipe.

Each key of the section is a name, and its value holds the settings. The name is also the kind of stage, as in
`codec: {}`, unless the settings give the kind, as in `mimi: {kind: codec}`.
"""

from typing import Any

from pydantic import ValidationError, ValidationInfo

from audiotok.errors import AudiotokError
from audiotok.recipe import check_key
from audiotok.stages.base import StageSettings
from audiotok.stages.registry import check_stage_name, stage_kinds


class RecipeStages(dict[str, StageSettings]):
    """The settings of each stage in a recipe, by name, in the order in which the dataset lists their columns.

    A name also works as an attribute. `stages.codec` is None if that kind exists but the recipe does not list it.
    """

    def __getattr__(self, name: str) -> StageSettings | None:
        if name not in self and name not in stage_kinds():
            raise AttributeError(name)
        return self.get(name)


def parse_stages(section: dict[str, Any], info: ValidationInfo) -> RecipeStages:
    """Validate each stage's settings with the class for its kind, and sort the stages. This is a pydantic validator."""
    if "plugins" not in info.data:  # a plug-in failed to load, and pydantic already reports that error
        return RecipeStages()
    settings_by_name = {name: _parse_stage(name, raw_settings, info) for name, raw_settings in section.items()}
    # The order in the file is ignored, so that reordering a recipe does not change the dataset.
    return RecipeStages(sorted(settings_by_name.items(), key=_column_order))


def _parse_stage(name: str, raw_settings: Any, info: ValidationInfo) -> StageSettings:
    """Return the settings of one stage. Raise ValueError or ValidationError, which pydantic collects and reports."""
    kind = name
    if isinstance(raw_settings, dict) and raw_settings.get("kind"):
        kind = raw_settings["kind"]
    try:
        check_key(str(kind), stage_kinds())
        check_stage_name(name)
        settings_class = stage_kinds()[kind]
        return settings_class.model_validate(raw_settings, context=info.context)
    except ValidationError as error:
        # Put the stage's name in front of each error's location, so that the message shows the key's full path.
        details: list[Any] = [detail | {"loc": (name, *detail["loc"])} for detail in error.errors()]
        raise ValidationError.from_exception_data(error.title, details) from None
    except ValueError as error:  # the kind is unknown
        raise ValueError(f"{error}. A stage under a name of your own needs a `kind`") from None
    except AudiotokError as error:  # the name is not allowed
        raise ValueError(str(error)) from None


def _column_order(named_settings: tuple[str, StageSettings]) -> tuple[int, bool, str]:
    """Return a sort key: first the kind's `order`, then the stage that is named after its kind, then the name."""
    name, settings = named_settings
    kind = settings.kind or name
    has_custom_name = name != kind
    return settings.order, has_custom_name, name
