"""Build the stages that a recipe asks for, and check the names of the stages and of their columns.

A stage group is one key of the recipe's `stages`, with the stage or stages that the key stands for.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- The recipe is the user's YAML file.
- Model pins record the exact revision of each model.
- A group's kind is its type, such as `codec`. It is the same as the group's name unless the recipe gives a `kind`.
- A stage amends a column if it sets the clips' `gain_db` or `captions` for the later stages.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import ModelPins
from audiotok.pipeline.recipe import Recipe
from audiotok.recipe.plugins import catching_plugin_errors
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.base import Stage, StageSettings
from audiotok.stages.loudness_gain import loudness_stages
from audiotok.steps.merge.merge_partitions import CLIP_FIELDS
from audiotok.store.shards import index_schema

_COLUMN_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_]*"


def build_stage_groups(recipe: Recipe, pins: ModelPins, recompute: Collection[str]) -> list[StageGroup]:
    """Return a group for `loudness`, if the recipe sets it, and one for each key of `stages`.

    `recompute` names the groups whose stored results are to be ignored. The groups' `sources` are left empty. Building
    a stage may download its model. Raise AudiotokError if the names of stages or of their columns clash.
    """
    groups = []
    if recipe.loudness is not None:
        stages = loudness_stages(recipe.loudness)
        groups.append(StageGroup("loudness", "loudness", stages, recompute="loudness" in recompute, amends="gain_db"))
    for name, settings in recipe.stages.items():
        kind = settings.kind or name
        stages = _build_stages(name, kind, settings, pins)
        # If two groups could set the same column of the records, only the first does.
        already_amended = {group.amends for group in groups}
        newly_amended = (stage.amends for stage in stages if stage.amends and stage.amends not in already_amended)
        amends = next(newly_amended, None)
        groups.append(StageGroup(name, kind, stages, recompute=name in recompute, amends=amends))

    _check_stage_names(groups)
    _check_column_names(groups)
    return groups


def _build_stages(group_name: str, kind: str, settings: StageSettings, pins: ModelPins) -> list[Stage[Any]]:
    """Build one group's stages, and name each after the group: `clap_text` in the group `my` becomes `my_text`."""
    with catching_plugin_errors(type(settings), f"The stage {group_name} could not be built"):
        stages = list(settings.build(pins))
        for stage in stages:
            stage.name = group_name + stage.kind.removeprefix(kind)
            # Use these once, so that a plug-in's mistake in one of them is reported here.
            _ = stage.fingerprint, stage.description(), stage.schema.names
    return stages


def _check_stage_names(groups: Sequence[StageGroup]) -> None:
    """Raise AudiotokError if two stages have the same name, ignoring case."""
    names = [stage.name.lower() for group in groups for stage in group.stages]
    for name in names:
        if names.count(name) > 1:
            raise AudiotokError(f"Two stages would be named {name}. Give one another name, and its `kind`.")


def _check_column_names(groups: Sequence[StageGroup]) -> None:
    """Raise AudiotokError if a stage's column has a name that is reserved, badly formed or already taken."""
    # The index of a stage with no fields has only the columns that the store itself adds, such as `key`.
    reserved_by_store = set(index_schema(pa.schema([])).names)
    owner_by_column_name = dict.fromkeys(CLIP_FIELDS, "every clip")
    for group in groups:
        field_names = {name for stage in group.stages for name in stage.schema.names}
        if clashes := sorted(field_names & reserved_by_store):
            raise AudiotokError(
                f"The stage {group.name} gives a column '{clashes[0]}', a name that the store has its own use for. "
                f"Rename it, as in {group.name}_{clashes[0]}."
            )
        for column in group.columns:
            name = column.name
            # The suffix _at is reserved for the columns that say where a stage's result is stored.
            if not re.fullmatch(_COLUMN_NAME_PATTERN, name) or name.lower().endswith("_at"):
                raise AudiotokError(
                    f"The stage {group.name} gives a column {name!r}. Name it with letters, digits and _, "
                    "starting with a letter and not ending in _at."
                )
            if name.lower() in owner_by_column_name:
                raise AudiotokError(
                    f"The stage {group.name} gives a column '{name}', as does {owner_by_column_name[name.lower()]}. "
                    f"Rename it, or list the stage as `my: {{kind: {group.kind}}}`, which makes it my_{name}."
                )
            owner_by_column_name[name.lower()] = f"the stage {group.name}"
