"""Give each step of a run its own part of the recipe, as plain data that can be pickled.

Nothing here refers to the workers, the store's indexes or anything else that lives in one process. Those belong to
`audiotok.pipeline.run.Run`, which a task finds by the run's id.

Terms:

- The store is the folder that holds the stages' results and the published datasets.
- A source is one input that the recipe lists, such as a table or a folder of audio.
- A partition is a slice of the corpus that fits in memory.
- The probe is the step that hashes and decodes each file, to find its length and level.
- A stage group is one entry of the recipe's `stages`, such as `codec`, with the stages that it stands for.
- A measure is a stage group that runs early, because a filter reads its columns or because it gives the clips a gain or
  a caption.
- The scratch folder is the run's temporary folder.
- The wiring is the recipe's readers, stages and filters, built and checked against each other.
- The table cache holds intermediate tables in the store, so that a later run can reuse them.
- A manifest is the JSON file that describes one published version of the dataset.
- Ready-made tokens were encoded elsewhere, and a table of pairs lists them in place of audio.
"""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from attrs import frozen

from audiotok.ingest.corpus_shard import CorpusShard
from audiotok.ingest.partitions import PARTITIONS_IN_FLIGHT
from audiotok.ingest.read_sources import IngestConfig
from audiotok.io import downloads
from audiotok.io.export_overlap import ExportFolder
from audiotok.outputs.exports.base import Export
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.run_options import RunOptions
from audiotok.pipeline.speaker_wiring import naming_group
from audiotok.pipeline.wiring import MeasureRound, Wiring
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.runtime.stage_runner import results_folder
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_config import CutConfig
from audiotok.steps.cut.cut_guides import spans_by_recording
from audiotok.steps.edit import EditConfig
from audiotok.steps.merge.merge_partitions import MergeConfig
from audiotok.steps.pairs.build_pairs import PairsConfig
from audiotok.steps.probe.probe_records import ProbeConfig
from audiotok.steps.probe.probe_stages import Digest, HeaderProbe, Probe
from audiotok.steps.publish.version_contents import PublishConfig
from audiotok.store.concurrent_runs import StoreSnapshot
from audiotok.store.table_cache import TableCache
from audiotok.store.versions import Store


# This is not a dataclass, because Prefect looks inside dataclasses and would draw a graph edge for each field.
@frozen
class RunConfig:
    """The settings of every step of one run, in the order in which the steps run."""

    run_id: str
    ingest: IngestConfig
    probe: ProbeConfig
    cut: CutConfig | None  # None if no source has `cut`
    edit: EditConfig | None  # None if there is no edit
    filters_after_probe: FilterSet
    measure_rounds: Sequence[MeasureRound]  # the stage groups that filters or other stages depend on
    main_groups: Sequence[StageGroup]  # the other stage groups, such as the codec
    merge: MergeConfig
    pairs: PairsConfig
    publish: PublishConfig
    exports: Sequence[Export]
    runs_models: bool = True  # False with `--only cpu`, which only looks up the results of stages that have a model

    @property
    def measure_groups(self) -> list[StageGroup]:
        return [group for measure_round in self.measure_rounds for group in measure_round.groups]

    @property
    def groups(self) -> list[StageGroup]:
        return [*self.measure_groups, *self.main_groups]

    @property
    def all_stages(self) -> list[Stage[Any]]:
        """Return every stage that the run uses, including those of the probe and cut steps."""
        cut_stages = self.cut.stages if self.cut else []
        inner_stages = [stage for group in self.groups for stage in group.inner_stages]
        probe_stages = [self.probe.digest, self.probe.header_probe, self.probe.probe]
        return [*probe_stages, *cut_stages, *self.publish.stages, *inner_stages]


@dataclass(frozen=True)
class CheckedRecipe:
    """A recipe whose tables, models and exports have passed their checks. Nothing has been written yet."""

    recipe: Recipe
    options: RunOptions
    wiring: Wiring
    export_folders: Sequence[ExportFolder]
    run_id: str
    store: Store
    store_at_start: StoreSnapshot  # taken before any source was read


def build_run_config(checked: CheckedRecipe, scratch: str) -> RunConfig:
    """Return the settings of every step. The steps will write their temporary tables in the folder `scratch`."""
    wiring = checked.wiring
    probe = _probe_config(checked)
    cache = TableCache(checked.store.uri, scratch if checked.options.dry else None)
    cut = None
    if wiring.cut:
        edited_spans = spans_by_recording(wiring.edits.by_id) if wiring.edits else {}
        cut = replace(wiring.cut, may_run_slow_models=not checked.options.dry, edited_spans=edited_spans)
    return RunConfig(
        run_id=checked.run_id,
        ingest=_ingest_config(checked, cache, scratch),
        probe=probe,
        cut=cut,
        edit=EditConfig(wiring.edits, wiring.filters.after_ingest, wiring.split_by_speaker) if wiring.edits else None,
        filters_after_probe=wiring.filters.after_probe,
        measure_rounds=wiring.measure_rounds,
        main_groups=wiring.main_groups,
        merge=_merge_config(checked, cache, results_folder(probe.probe)),
        pairs=_pairs_config(checked, cache, scratch),
        publish=_publish_config(checked, cache),
        exports=checked.recipe.exports,
    )


def _ingest_config(checked: CheckedRecipe, cache: TableCache, scratch: str) -> IngestConfig:
    """Return the settings of the step that reads the sources' rows and divides them into partitions."""
    recipe = checked.recipe
    wiring = checked.wiring
    max_remote_bytes = math.inf
    if not recipe.cluster:
        # Limit the bytes of remote files in one partition. The download cache keeps for certain only the newest files
        # that fill half of its limit. The partitions that are in progress, and one more, must fit in that half.
        max_remote_bytes = downloads.cache_limit_bytes() / 2 / (PARTITIONS_IN_FLIGHT + 1)
    corpus_shard = None
    if part := checked.options.part:
        corpus_shard = part.shard or CorpusShard(0, 1)
    return IngestConfig(
        readers=wiring.readers,
        filters=wiring.filters.after_ingest,
        allow_empty_captions=recipe.filters.get("require_caption") is False or wiring.has_transcriber,
        limit=checked.options.limit,
        recompute="ingest" in checked.options.recompute,
        max_remote_bytes=max_remote_bytes,
        cache=cache,
        scratch=scratch,
        export_folders=checked.export_folders,
        edits=wiring.edits,
        corpus_shard=corpus_shard,
        project_folder=posixpath.dirname(checked.store.uri),
        names_clip_ids=bool(wiring.edits or wiring.filters.named_ids),
    )


def _probe_config(checked: CheckedRecipe) -> ProbeConfig:
    """Return the settings of the probe, with its three stages, which hash a file, read its header and decode it."""
    wiring = checked.wiring
    # The clips that are cut from one recording usually share one copy of its long columns. Mining pairs from the
    # sources' clips reads those columns from every clip, so then each clip needs its own copy.
    mines_pairs_from_clips = any(not table.table for table in checked.recipe.pairs)
    return ProbeConfig(
        digest=Digest(),
        header_probe=HeaderProbe(),
        probe=Probe(),
        ready_made=wiring.pairs.ready_made,
        recompute=checked.options.recompute,
        cut_sources=list(wiring.cut.sources) if wiring.cut else [],
        shares_long_columns=not mines_pairs_from_clips,
    )


def _merge_config(checked: CheckedRecipe, cache: TableCache, probe_folder: str) -> MergeConfig:
    """Return the settings of the step that joins the partitions. `probe_folder` holds the probe's stored results."""
    recipe = checked.recipe
    wiring = checked.wiring
    namer = naming_group(wiring.groups)
    return MergeConfig(
        stages=wiring.stages,
        columns=wiring.columns,
        splits=recipe.splits,
        held_out=wiring.held_out,
        # Merge checks that the clip ids in the recipe's conditions exist. A run with a row limit may not reach them.
        named_ids=() if checked.options.limit else wiring.filters.named_ids,
        voice_names=namer.voice_names if namer and not checked.options.limit else (),
        edits=wiring.edits,
        reads_every_row=not checked.options.limit,
        duplicates=recipe.duplicates,
        has_cut_sources=any(source.cut_by for source in recipe.sources),
        probe_folder=probe_folder,
        recompute="probe" in checked.options.recompute,
        cache=cache,
    )


def _pairs_config(checked: CheckedRecipe, cache: TableCache, scratch: str) -> PairsConfig:
    pairs = checked.wiring.pairs
    return PairsConfig(
        tables=pairs.tables,
        score_columns=pairs.score_columns,
        token_stage=pairs.token_stage,
        extra_token_stages=pairs.extra_token_stages,
        splits=checked.recipe.splits,
        recompute="pairs" in checked.options.recompute,
        store=checked.store,
        cache=cache,
        scratch=scratch,
    )


def _publish_config(checked: CheckedRecipe, cache: TableCache) -> PublishConfig:
    recipe = checked.recipe
    wiring = checked.wiring
    # The manifest records the tables of pairs with `mine.better` (whether a higher score wins) filled in.
    recipe_as_run = recipe.model_copy(update={"pairs": list(wiring.pairs.tables.values())})
    recomputes_ready_made = wiring.pairs.ready_made is not None and "pairs" in checked.options.recompute
    return PublishConfig(
        store=checked.store,
        run_id=checked.run_id,
        stages=wiring.stages,
        columns=wiring.columns,
        manifest_fields={
            "contents": sorted(recipe.contents()),
            "constants": wiring.constants,
            "recipe": recipe_as_run.model_dump(),
        },
        gates=recipe.gates,
        store_at_start=checked.store_at_start,
        recomputed=recomputes_ready_made or any(group.recompute for group in wiring.groups),
        cache=cache,
    )
