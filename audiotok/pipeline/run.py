"""A recipe made ready: what each step is given, and what stays open while they run."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from audiotok.errors import AudiotokError
from audiotok.ingest.partitions import PARTITIONS_IN_FLIGHT
from audiotok.ingest.read_sources import IngestConfig
from audiotok.io import downloads
from audiotok.io.scratch import scratch_folder
from audiotok.models.checkpoints import ModelPins
from audiotok.pipeline.edited_code import EditedCodeCheck
from audiotok.pipeline.recipe import Recipe, RecipeLike, load_recipe
from audiotok.pipeline.wiring import Wiring, wire_recipe
from audiotok.recipe.plugins import catching_plugin_errors
from audiotok.runtime.audio_cache_space import open_audio_cache_space
from audiotok.runtime.progress import Progress
from audiotok.runtime.stage_runner import StageRunner, index_file_name, results_folder
from audiotok.runtime.workers.base import Workers
from audiotok.runtime.workers.dask_cluster import DaskWorkers
from audiotok.runtime.workers.jobs import PickledStage
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.steps.merge.merge_partitions import MergeConfig
from audiotok.steps.pairs.build_pairs import PairsConfig
from audiotok.steps.probe.probe_records import ProbeConfig
from audiotok.steps.probe.probe_stages import Digest, HeaderProbe, Probe
from audiotok.steps.publish.version_contents import PublishConfig
from audiotok.store import concurrent_runs
from audiotok.store.leases import hold_lease, new_run_id, order_after_stored_runs
from audiotok.store.table_cache import TableCache
from audiotok.store.versions import Store


def parse_step_names(recompute: Sequence[str]) -> list[str]:
    """Read `recompute` as people type it: an item may hold several names, with commas or spaces between them."""
    return " ".join([recompute] if isinstance(recompute, str) else recompute).replace(",", " ").split()


def check_options(recipe: Recipe, recompute: Sequence[str], limit: int | None) -> None:
    used = {"cut": any(it.cut for it in recipe.sources), "loudness": recipe.loudness, "pairs": recipe.pairs}
    steps = ["ingest", "probe", *recipe.stages, *filter(used.get, used)]
    if unknown := [step for step in recompute if step not in steps]:
        raise AudiotokError(f"Cannot recompute '{unknown[0]}': this recipe's stages are {', '.join(steps)}.")
    if limit is not None and limit < 1:
        raise AudiotokError(f"The row limit is {limit}; it should be 1 or more.")


class Run:
    """Making one checks the recipe, its tables and its models, and only then writes to the store.

    No step is given the run, only its own part of it. A `dry` run reads the store as any other does, and writes to its
    scratch folder instead.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        recompute: Sequence[str] = (),
        limit: int | None = None,
        *,
        dry: bool = False,
        workers: Workers | None = None,
    ) -> None:
        self.recipe = it = load_recipe(recipe)
        recompute = parse_step_names(recompute)
        check_options(it, recompute, limit)
        self._export_folders = it.export_folders()
        self.store = Store(it.store)
        self.id = order_after_stored_runs(new_run_id(), self.store.uri)
        self._at_start = concurrent_runs.take_snapshot(self.store)
        wiring = wire_recipe(it, pins := ModelPins(f"{self.store.uri}/models"), recompute)
        for export in it.exports:
            with catching_plugin_errors(type(export), f"The {export.format} export failed its check"):
                export.prepare({stage.name: stage.description() for stage in wiring.stages}, pins)
        self.filters, self.notes = wiring.filters, wiring.notes
        self.cut_config, self.rounds = wiring.cut, [(it.groups, it.filters) for it in wiring.measure_rounds]
        self.measures = [entry for entries, _ in self.rounds for entry in entries]
        self.main_groups = [entry for entry in wiring.groups if entry not in self.measures]
        cut_sources, cutters = (self.cut_config.sources, self.cut_config.stages) if self.cut_config else ((), [])
        mines_clips = any(not table.table for table in it.pairs)  # and so reads each one's columns
        self.probe_config = ProbeConfig(
            Digest(), HeaderProbe(), Probe(), wiring.pairs.ready_made, recompute, cut_sources, not mines_clips
        )
        stages = [
            self.probe_config.digest,
            self.probe_config.header_probe,
            self.probe_config.probe,
            *cutters,
            *wiring.stages,
        ]

        with ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder())
            self.progress = stack.enter_context(Progress(stages))
            lease = stack.enter_context(ExitStack())  # ends after the workers, so that no job writes without it
            stashes = stack.enter_context(ExitStack())  # as does this
            if workers is None:
                workers = (
                    DaskWorkers(it.cluster, it.device, it.workers)
                    if it.cluster and not dry
                    else WorkerPool(it.device, it.workers)
                )
            stack.callback(workers.close)
            wants = [stage.want for stage in wiring.stages if stage.want and not dry]
            stashing = stashes.enter_context(open_audio_cache_space(wants, workers.audio_cache_bytes, scratch))
            self.runner = StageRunner(
                self.store.uri, scratch if dry else self.store.uri, scratch, self.id, workers, self.progress, stashing
            )
            stack.callback(self.runner.close)
            cache = TableCache(self.store.uri, scratch if dry else None)
            cache.used.update(map(index_file_name, stages))
            self._share_out(wiring, recompute, limit, cache, scratch)
            self._edited_code = EditedCodeCheck(
                f"{self.store.uri}/models", wiring.groups, self.runner.has_stored_results
            )
            self._is_whole_run = limit is None and not dry
            if not dry:
                unknown = [stage for stage in stages if stage.has_model and not self.runner.has_stored_results(stage)]
                workers.preload(list(map(PickledStage.from_stage, unknown)))
                self.store.create()
                lease.enter_context(hold_lease(self.store.uri, self.id))
                pins.save()
                self._edited_code.record_first_use()
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._stack.close()

    def warnings(self) -> list[str]:
        """Return the warnings about the recipe itself and its plug-ins."""
        return [*self._edited_code.warnings, *self.filters.warnings()]

    def finish(self) -> None:
        """Call this when the corpus has been through every stage."""
        if self._is_whole_run:
            self._edited_code.record_recomputed()

    def _share_out(
        self, wiring: Wiring, recompute: Sequence[str], limit: int | None, cache: TableCache, scratch: str
    ) -> None:
        recipe = self.recipe
        self.ingest_config = IngestConfig(
            readers=wiring.readers,
            filters=wiring.filters.after_ingest,
            allow_empty_captions=recipe.filters.get("require_caption") is False
            or any(it.amends == "captions" for it in wiring.groups),
            limit=limit,
            recompute="ingest" in recompute,
            # All that is in flight must stay in the half of the download cache that is sure to be there.
            max_remote_bytes=math.inf
            if recipe.cluster
            else downloads.cache_limit_bytes() / 2 / (PARTITIONS_IN_FLIGHT + 1),
            cache=cache,
            scratch=scratch,
            export_folders=self._export_folders,
        )
        self.merge_config = MergeConfig(
            stages=wiring.stages,
            columns=wiring.columns,
            splits=recipe.splits,
            held_out=wiring.held_out,
            named_ids=() if limit else wiring.filters.named_ids,
            duplicates=recipe.duplicates,
            has_cut_sources=any(source.cut_by for source in recipe.sources),
            probe_folder=results_folder(self.probe_config.probe),
            recompute="probe" in recompute,
            cache=cache,
        )
        self.pairs_config = PairsConfig(
            tables=wiring.pairs.tables,
            score_columns=wiring.pairs.score_columns,
            token_stage=wiring.pairs.token_stage,
            extra_token_stages=wiring.pairs.extra_token_stages,
            splits=recipe.splits,
            recompute="pairs" in recompute,
            store=self.store,
            cache=cache,
            scratch=scratch,
        )
        as_run = recipe.model_copy(update={"pairs": list(wiring.pairs.tables.values())}).model_dump()
        self.publish_config = PublishConfig(
            store=self.store,
            run_id=self.id,
            stages=wiring.stages,
            columns=wiring.columns,
            manifest_fields={"contents": sorted(recipe.contents()), "constants": wiring.constants, "recipe": as_run},
            gates=recipe.gates,
            store_at_start=self._at_start,
            recomputed=any(it.recompute for it in wiring.groups)
            or bool(wiring.pairs.ready_made and self.pairs_config.recompute),
            cache=cache,
        )
