"""Wire a recipe up: open its sources, build its stages, and work out which stages and filters each source goes through.

A stage group is one key of the recipe's `stages`. A measure is a group that runs before the others, because a filter
reads its columns or because it amends the records with a gain, a caption or a speaker.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- A source is one input that the recipe lists, such as a table or a folder of audio.
- Model pins record the exact revision of each model.
- A pair table is one item of the recipe's `pairs`. It lists votes between two clips, or has `mine`, which makes
  preference pairs by ranking clips by a score.
- The transcriber is the stage group that writes captions for clips that have none.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attrs import frozen

from audiotok.ingest.edits.read_edits import Edits, read_edits
from audiotok.ingest.open_sources import name_sources, open_reader
from audiotok.ingest.source_reader import SourceReader
from audiotok.models.checkpoints import ModelPins
from audiotok.pipeline.build_stage_groups import build_stage_groups
from audiotok.pipeline.filter_placement import FilterPlacement, build_held_out, place_filters
from audiotok.pipeline.pair_wiring import PairWiring, find_score_columns, open_takes_reader, wire_pairs
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.recipe_columns import RecipeColumns
from audiotok.pipeline.speaker_wiring import check_scores_have_references, speaker_warnings, wire_speakers
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.source_settings import Source, sources_split_by_speaker
from audiotok.runtime.run_stage_group import StageGroup, runs_per_caption
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_config import CutConfig, WhisperChoice
from audiotok.steps.merge.held_out import HeldOutRules
from audiotok.store.stage_columns import Column


@frozen
class MeasureRound:
    """Some measures that can run at the same time, and the filters that are applied once they have finished."""

    groups: Sequence[StageGroup]
    filters: FilterSet


@dataclass(frozen=True)
class Wiring:
    """A recipe's readers, stages and filters, built and checked against each other."""

    readers: list[SourceReader]
    groups: list[StageGroup]
    filters: FilterPlacement
    held_out: HeldOutRules
    cut: CutConfig | None  # None if no source has `cut`
    pairs: PairWiring
    constants: dict[str, dict[str, Any]]  # for each source: the columns that the recipe gives all of its rows
    warnings: Sequence[str] = ()  # about the settings
    edits: Edits | None = None  # None unless there is at least one edit
    split_by_speaker: Collection[str] = ()  # the sources whose `group` is the speaker
    dataset_columns: Sequence[str] = ()  # the names of the published clips' columns, except arrays

    @property
    def stages(self) -> list[Stage[Any]]:
        """Return the stages whose results are published: those of every group, and the reader of ready-made tokens."""
        stages = [stage for group in self.groups for stage in group.stages]
        return [self.pairs.ready_made, *stages] if self.pairs.ready_made else stages

    @property
    def columns(self) -> list[Column]:
        return [column for group in self.groups for column in group.columns]

    @property
    def has_transcriber(self) -> bool:
        return any(group.amends == "captions" for group in self.groups)

    @property
    def measure_rounds(self) -> list[MeasureRound]:
        """Return the measures in up to four rounds, in the order in which they must run.

        Naming the speakers comes first, so that nothing is spent on an unwanted speaker. The gain is next, since it
        changes the audio for every later stage. Measures that read captions come last if a transcriber writes those
        captions. The filters that read any stage's columns are applied after the last round.
        """
        naming_groups: list[StageGroup] = []
        gain_groups: list[StageGroup] = []
        before_captions: list[StageGroup] = []
        after_captions: list[StageGroup] = []
        for group in self.groups:
            if not self._is_measure(group):
                continue
            reads_captions = any(runs_per_caption(stage) for stage in group.stages)
            if group.amends == "speaker":
                naming_groups.append(group)
            elif group.amends == "gain_db":
                gain_groups.append(group)
            elif reads_captions and self.has_transcriber and not group.amends:
                after_captions.append(group)
            else:
                before_captions.append(group)

        no_filters = FilterSet(settings={}, aliases={}, definitions={})
        rounds = [
            MeasureRound(groups, no_filters) for groups in (gain_groups, before_captions, after_captions) if groups
        ]
        if rounds:
            rounds[-1] = MeasureRound(rounds[-1].groups, self.filters.after_measures)
        elif naming_groups and any(self.filters.after_measures.settings.values()):
            rounds.append(MeasureRound([], self.filters.after_measures))
        if naming_groups:
            rounds.insert(0, MeasureRound(naming_groups, self.filters.after_naming))
        return rounds

    @property
    def main_groups(self) -> list[StageGroup]:
        """Return the groups that are not measures. They run last, on the records that passed every filter."""
        return [group for group in self.groups if not self._is_measure(group)]

    def _is_measure(self, group: StageGroup) -> bool:
        """Return True if the group sets the clips' gain, captions or speakers, or if a filter reads its columns."""
        return bool(group.amends) or group.name in self.filters.after_measures.stage_groups

    @property
    def notes(self) -> list[str]:
        """Return the choices that were made on the user's behalf, for the run's summary."""
        reader_notes = [note for reader in self.readers for note in reader.notes]
        return reader_notes + self.filters.notes


def wire_recipe(recipe: Recipe, pins: ModelPins, recompute: Collection[str]) -> Wiring:
    """Build everything that a recipe describes. Raise AudiotokError if a table, a model or a filter is wrong.

    This opens a reader for each source and pair table, builds the stage groups, lists the sources that each group runs
    on, and decides when each filter is applied. `recompute` names the steps whose stored results are ignored.
    """
    settings_by_name = name_sources([*recipe.sources, *recipe.pairs])
    sources = {name: settings for name, settings in settings_by_name.items() if isinstance(settings, Source)}
    pair_tables = {name: settings for name, settings in settings_by_name.items() if isinstance(settings, PairTable)}

    # Tables are opened before models, which may be a long download. The exception is a table to mine pairs from,
    # since the columns that it needs depend on which scores the stages compute.
    edits = read_edits(recipe.edits) if recipe.edits else None
    readers_by_name = _open_unmined_readers(settings_by_name, pins)
    groups = build_stage_groups(recipe, pins, recompute)
    source_columns = [column for name in sources for column in readers_by_name[name].columns]
    score_columns = find_score_columns(pair_tables, groups, source_columns)
    for name, pair_table in pair_tables.items():
        if pair_table.mine and pair_table.table:
            readers_by_name[name] = open_takes_reader(name, pair_table, score_columns[name])
    readers = [readers_by_name[name] for name in settings_by_name if name in readers_by_name]

    groups = wire_speakers(groups, recipe, sources, readers)
    check_scores_have_references(score_columns, groups, readers)
    pairs = wire_pairs(pair_tables, score_columns, groups, recipe.exports)
    groups = [replace(group, sources=[*sources, *pairs.tables_that_need(group)]) for group in groups]
    columns = RecipeColumns(readers, groups)
    return Wiring(
        readers=readers,
        groups=groups,
        cut=CutConfig.from_sources(sources, "cut" in recompute, pins, _whisper_of_transcribe(recipe)),
        filters=place_filters(recipe, columns, groups, sources, pairs.tables_with_audio),
        held_out=build_held_out(recipe.held_out, columns, sources),
        pairs=pairs,
        constants={name: getattr(settings, "constants", {}) for name, settings in settings_by_name.items()},
        warnings=[*(edits.warnings if edits else ()), *speaker_warnings(groups, recipe, sources, readers)],
        dataset_columns=columns.dataset_columns,
        edits=edits if edits and edits.by_id else None,
        split_by_speaker=sources_split_by_speaker(sources),
    )


def _whisper_of_transcribe(recipe: Recipe) -> WhisperChoice | None:
    """Return the model and language of the recipe's first stage of the kind `transcribe`, if it has one."""
    for name, settings in recipe.stages.items():
        if (settings.kind or name) == "transcribe":
            return WhisperChoice(**settings.model_dump(include=set(WhisperChoice._fields)))
    return None


def _open_unmined_readers(
    settings_by_name: Mapping[str, Source | PairTable], pins: ModelPins
) -> dict[str, SourceReader]:
    """Return, by name, an open reader for every source, and for every pair table that has no `mine`."""
    return {
        name: open_reader(name, settings, remember=pins.remember)
        for name, settings in settings_by_name.items()
        if isinstance(settings, Source) or not settings.mine
    }
