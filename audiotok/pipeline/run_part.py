"""Narrow a run to a part of the work: some steps (`--only`), one shard of the corpus (`--shard`), or both.

Such a run stores its results and publishes nothing. A later run of the whole recipe finds them in the store.

Besides the names of steps, `--only` takes two words:

- `gpu` stands for every step that has a model.
- `cpu` stands for all the work that can be done without running a model. A model's stored results are used. A clip that
  lacks such a result is left *waiting*, and no later step sees it.

A *stage group* is one key of the recipe's `stages`. A *measure* is a group that runs early, in one of several rounds,
because filters or later stages depend on it. The other groups are the *main* groups.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from attrs import evolve

from audiotok.errors import AudiotokError
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.run_options import CPU, GPU, RunPart
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.base import Stage


def restrict_to_part(config: RunConfig, part: RunPart, recipe: Recipe) -> RunConfig:
    """Return the settings of a run that has only the part's steps, and the steps that those depend on."""
    model_steps = [] if recipe.device == "cpu" else _steps_with_models(config)
    if part.asks_for(CPU, recipe):
        return _leave_models_out(config) if model_steps else config
    if not part.only:
        return config
    wanted_steps = {*part.only, *(model_steps if part.asks_for(GPU, recipe) else ())}
    config = _keep_steps(config, wanted_steps)
    stages = [stage for group in config.groups for stage in group.stages]
    if config.probe.ready_made:
        stages.insert(0, config.probe.ready_made)
    return evolve(config, publish=replace(config.publish, stages=stages))


def check_part_recomputes(config: RunConfig, recompute: Sequence[str]) -> None:
    """Raise AudiotokError if `recompute` names a step that the restricted run does not compute."""
    steps = ["ingest", "probe", *(group.name for group in config.groups if not group.waits_for_gpu)]
    if config.cut and not config.cut.waits_for_gpu:
        steps.append("cut")
    if config.probe.ready_made:
        steps.append("pairs")
    for name in recompute:
        if name not in steps:
            raise AudiotokError(f"Cannot recompute '{name}': this part of the run computes {', '.join(steps)}.")


def _has_model(stages: Iterable[Stage[Any]]) -> bool:
    # This ignores `may_use_gpu`, which differs between machines. Every machine must divide the work in the same way.
    return any(stage.has_model for stage in stages)


def _steps_with_models(config: RunConfig) -> list[str]:
    names = [group.name for group in config.groups if _has_model(group.stages)]
    return ["cut", *names] if config.cut and _has_model(config.cut.stages) else names


def _leave_models_out(config: RunConfig) -> RunConfig:
    """Return settings with which every step runs, but the stages that have a model are only looked up."""

    def defer(groups: Sequence[StageGroup]) -> list[StageGroup]:
        return [replace(group, waits_for_gpu=_has_model(group.stages)) for group in groups]

    cut = config.cut
    if cut and _has_model(cut.stages):
        cut = replace(cut, may_run_slow_models=False, waits_for_gpu=True)
    rounds = [evolve(measure_round, groups=defer(measure_round.groups)) for measure_round in config.measure_rounds]
    return evolve(config, cut=cut, measure_rounds=rounds, main_groups=defer(config.main_groups), runs_models=False)


def _keep_steps(config: RunConfig, wanted_steps: set[str]) -> RunConfig:
    """Drop everything after the last wanted step, and the unwanted groups that would run beside it."""
    groups_by_round = [*(measure_round.groups for measure_round in config.measure_rounds), config.main_groups]
    for index, groups in reversed(list(enumerate(groups_by_round))):
        if wanted_groups := [group for group in groups if group.name in wanted_steps]:
            return evolve(config, measure_rounds=config.measure_rounds[:index], main_groups=wanted_groups)

    config = evolve(config, measure_rounds=[], main_groups=[])
    if config.cut and "cut" not in wanted_steps:
        # The edits and the filters are about clips, and would misjudge recordings that are not yet cut.
        no_filters = FilterSet(settings={}, aliases={}, definitions={})
        return evolve(config, cut=None, edit=None, filters_after_probe=no_filters)
    return config
