"""Open a run: check its recipe, and hold what the run needs in this process until it ends.

A run has two halves. Its `RunConfig` is plain data, whose parts are passed to the steps. The `Run` itself holds what
cannot be passed around: the workers, the store's indexes, the lease on the store, the progress display, and whatever
the steps collect together. A Prefect task is given the run's id, and finds the `Run` with `get_open_run`.

Terms:

- The store is the folder that holds the stages' results and the published datasets.
- A stage computes one result for each clip or caption, such as a clip's tokens.
- A stage group is one entry of the recipe's `stages`, such as `codec`, with the stages that it stands for.
- A plug-in is a user's Python file that the recipe lists.
- Model pins record the exact revision of each model.
- The scratch folder is the run's temporary folder.
- A lease is a file in the store that shows that a process is using it.
- The table cache holds intermediate tables in the store, so that a later run can reuse them.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

from audiotok.ingest.read_sources import IngestConfig
from audiotok.io.scratch import scratch_folder
from audiotok.models.checkpoints import ModelPins
from audiotok.pipeline.edited_code import EditedCodeCheck
from audiotok.pipeline.gpu_guess import expects_gpu
from audiotok.pipeline.recipe import Recipe, RecipeLike, load_recipe
from audiotok.pipeline.run_config import CheckedRecipe, build_run_config
from audiotok.pipeline.run_options import GPU, RunOptions, RunPart, check_options, parse_step_names
from audiotok.pipeline.run_part import check_part_recomputes, restrict_to_part
from audiotok.pipeline.wiring import wire_recipe
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.recipe.plugins import catching_plugin_errors
from audiotok.runtime.audio_cache_space import open_audio_cache_space
from audiotok.runtime.progress import Progress
from audiotok.runtime.stage_runner import StageRunner, index_file_name, results_folder
from audiotok.runtime.workers.base import Workers
from audiotok.runtime.workers.dask_cluster import DaskWorkers
from audiotok.runtime.workers.jobs import PickledStage
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.stages.base import Stage
from audiotok.steps.merge.merge_partitions import MergeConfig
from audiotok.steps.pairs.build_pairs import PairsConfig
from audiotok.steps.publish.version_contents import PublishConfig
from audiotok.store import concurrent_runs
from audiotok.store.leases import hold_lease, new_run_id, order_after_stored_runs
from audiotok.store.recompute_markers import distrust_results_before
from audiotok.store.selection import find_selected_column
from audiotok.store.table_cache import TableCache
from audiotok.store.versions import Store

ConfigWithCache = TypeVar("ConfigWithCache", IngestConfig, MergeConfig, PairsConfig, PublishConfig)

_open_runs: dict[str, "Run"] = {}  # by run id


def get_open_run(run_id: str) -> "Run":
    """Return the run of this process that has this id. Raise InterruptedError if it has already ended."""
    try:
        return _open_runs[run_id]
    except KeyError:
        raise InterruptedError(f"The run {run_id} has ended, or belongs to another process.") from None


class Run:
    """One open run of a recipe. Use it in a `with` block, which closes it.

    Creating a run checks the recipe, its tables and its models, and writes to the store only if they all pass. A `dry`
    run reads the store as usual, but writes to its scratch folder. The run closes any `workers` that it is given.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        recompute: Sequence[str] = (),
        limit: int | None = None,
        *,
        dry: bool = False,
        workers: Workers | None = None,
        part: RunPart | None = None,
    ) -> None:
        """Check the recipe, open what the run needs, and register the run so that `get_open_run` finds it.

        Unless the run is `dry`, this also loads each model that has no stored results, and takes a lease on the store.
        `recompute` names the steps whose stored results are ignored. `limit` is the most rows to read from each source.
        With a `part`, the run's `config` has only that part's steps.
        """
        self.recipe = load_recipe(recipe)
        self._options = RunOptions(parse_step_names(recompute), limit, dry, part)
        self.part = part
        checked, pins = _check_recipe(self.recipe, self._options)
        self.id = checked.run_id
        self.store = checked.store
        self._wiring = checked.wiring
        self._absent_reads: set[tuple[str, str]] = set()  # (filter, column) for each read of a column that a clip lacks
        self._workers_have_gpu: bool | None = None  # known only if a model had to be loaded at the start

        # If anything below fails, the stack closes what is already open. Otherwise `__exit__` does.
        with ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder())
            self.config = build_run_config(checked, scratch)
            if part:
                self.config = restrict_to_part(self.config, part, self.recipe)
                check_part_recomputes(self.config, self._options.recompute)
            self.progress = stack.enter_context(Progress(self.config.all_stages))
            # The lease and the decoded-audio cache are closed after the workers, so that no job outlives them.
            outlives_workers = stack.enter_context(ExitStack())
            self._workers = workers or _create_workers(self.recipe, dry)
            stack.callback(self._workers.close)
            self.runner = self._open_stage_runner(scratch, outlives_workers)
            stack.callback(self.runner.close)
            self._table_cache = self._open_table_cache(scratch)
            self._edited_code = EditedCodeCheck(
                f"{self.store.uri}/models", self._wiring.groups, self.runner.has_stored_results
            )
            if not dry and self.config.runs_models:
                self._load_new_models()
            if not dry:
                self._start_writing_to_store(pins, outlives_workers)
            _open_runs[self.id] = self
            stack.callback(_open_runs.pop, self.id, None)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._stack.close()

    def _open_stage_runner(self, scratch: str, stack: ExitStack) -> StageRunner:
        """Return the run's StageRunner, with a decoded-audio cache that lasts until `stack` closes."""
        dry = self._options.dry
        stages = [stage for stage in self.config.publish.stages if self.config.runs_models or not stage.has_model]
        audio_specs = [] if dry else [stage.want for stage in stages if stage.want]
        cache_space = stack.enter_context(open_audio_cache_space(audio_specs, self._workers.audio_cache_bytes, scratch))
        output = scratch if dry else self.store.uri
        return StageRunner(self.store.uri, output, scratch, self.id, self._workers, self.progress, cache_space)

    def _open_table_cache(self, scratch: str) -> TableCache:
        """Return the table cache. Each stage's index file is marked as used, so that `audiotok gc` keeps it."""
        cache = TableCache(self.store.uri, scratch if self._options.dry else None)
        cache.used.update(index_file_name(stage) for stage in self.config.all_stages)
        return cache

    def _load_new_models(self) -> None:
        """Load in a worker each model that has no results in the store, so that a bad model fails before any work.

        If any is loaded, also record whether the workers have a GPU.
        """
        model_stages = [stage for stage in self.config.all_stages if stage.has_model]
        new_stages = [stage for stage in model_stages if not self.runner.has_stored_results(stage)]
        pickled_stages = [PickledStage.from_stage(stage) for stage in new_stages]
        self._workers.preload(pickled_stages)
        if gpu_stage := next((stage for stage in pickled_stages if stage.has_model), None):
            self._workers_have_gpu = self._workers.is_on_gpu(gpu_stage)

    def _start_writing_to_store(self, pins: ModelPins, stack: ExitStack) -> None:
        """Create the store if it is new, hold a lease on it until `stack` closes, and record the models in use."""
        self.store.create()
        stack.enter_context(hold_lease(self.store.uri, self.id))
        pins.save()
        self._edited_code.record_first_use()

    def with_shared_cache(self, config: ConfigWithCache) -> ConfigWithCache:
        """Return a step's config with this run's own TableCache in it. Pass that to the step.

        The cache lists the tables that all the steps used, and publishing saves the list so that `audiotok gc` keeps
        them. A config may be a copy, so whatever a step added to the config's own cache could be lost.
        """
        return replace(config, cache=self._table_cache)

    def for_publishing(self, config: PublishConfig) -> PublishConfig:
        """Return the publish step's config with this run's cache, and with its warnings so far, for the report."""
        return replace(self.with_shared_cache(config), run_warnings=[*self.warnings(), *self.runner.warnings])

    def with_shared_reads(self, filters: FilterSet) -> FilterSet:
        """Return a copy of the filters that reports to this run each read of a column that a clip lacks.

        The copy adds (filter name, column) to the run's own set, from which `warnings` makes its messages.
        """
        return replace(filters, absent_reads=self._absent_reads)

    @cached_property
    def gpu_group_names(self) -> set[str]:
        """Return the names of the stage groups that compute on a GPU: those with a model, if the workers have one.

        No worker is started for this. If none has been started yet, whether they have a GPU is a guess.
        """
        return {group.name for group in self.config.groups if self.uses_gpu(group.stages)}

    def uses_gpu(self, stages: Sequence[Stage[Any]]) -> bool:
        """Return True if one of the stages has a model, and the workers have a GPU or are expected to."""
        model_stage = next((stage for stage in stages if stage.has_model and stage.may_use_gpu), None)
        if model_stage is None or not self.config.runs_models:
            return False
        if self._workers_have_gpu is None:
            return expects_gpu(self.recipe, self.runner.rates.last_device(model_stage))
        return self._workers_have_gpu

    @property
    def notes(self) -> list[str]:
        """Return the choices that were made on the user's behalf, for the run's summary."""
        return self._wiring.notes

    def warnings(self) -> list[str]:
        """Return the warnings about the recipe and its plug-ins."""
        warnings = [*self._edited_code.warnings, *self._wiring.warnings]
        cpu_only_stage = next((stage for stage in self.config.all_stages if not stage.may_use_gpu), None)
        if cpu_only_stage and self.recipe.device == "cuda":
            warnings.append(f"{cpu_only_stage.name} runs on the CPU. For the GPU, install onnx-gpu in place of onnx.")
        asks_for_gpu = self.part and self.part.asks_for(GPU, self.recipe)
        if asks_for_gpu and not any(stage.has_model for stage in self.config.all_stages):
            warnings.append(f"No stage of this recipe runs on a GPU, so `only: {GPU}` has no effect.")
        return [*warnings, *self._wiring.filters.warnings(self._absent_reads)]

    def finish(self) -> None:
        """Record which code computed the recomputed plug-in stages. Call this once every partition is processed."""
        leaves_clips_out = self._options.limit or (self.part and self.part.shard) or not self.config.runs_models
        if leaves_clips_out or self._options.dry:
            return
        # The old code's results remain for clips that are absent or rejected now, and such a clip may come back.
        for stage in self._edited_code.edited_and_recomputed:
            distrust_results_before(self.id, f"{self.store.uri}/{results_folder(stage)}")
        self._edited_code.record_recomputed()


def _check_recipe(recipe: Recipe, options: RunOptions) -> tuple[CheckedRecipe, ModelPins]:
    """Check a recipe's options, tables, models and exports, without writing anything.

    Also return the pins (the exact revisions of the models), which are not yet saved.
    """
    check_options(recipe, options.recompute, options.limit, options.part)
    export_folders = recipe.export_folders()
    store = Store(recipe.store)
    # Run ids sort by time. This one must sort after those of earlier runs, even if a machine's clock is wrong.
    run_id = order_after_stored_runs(new_run_id(), store.uri)
    # Publishing compares the store with this snapshot, to see whether another run has published meanwhile.
    store_at_start = concurrent_runs.take_snapshot(store)

    pins = ModelPins(f"{store.uri}/models")
    wiring = wire_recipe(recipe, pins, options.recompute)
    for export in recipe.exports:
        for name in export.selection.column_names if export.selection else ():
            find_selected_column(name, wiring.dataset_columns)
        with catching_plugin_errors(type(export), f"The {export.format} export failed its check"):
            export.prepare({stage.name: stage.description() for stage in wiring.stages}, pins)
    return CheckedRecipe(recipe, options, wiring, export_folders, run_id, store, store_at_start), pins


def _create_workers(recipe: Recipe, dry: bool) -> Workers:
    """Return the recipe's workers, which start on first use. A dry run stays on this machine, where it writes."""
    if recipe.cluster and not dry:
        return DaskWorkers(recipe.cluster, recipe.device, recipe.workers)
    return WorkerPool(recipe.device, recipe.workers)
