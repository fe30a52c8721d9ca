"""A recipe made ready: what each step is given, and what stays open while they run."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

from audiotok.compute.computer import Computer, index_name, results_folder
from audiotok.compute.progress import Progress
from audiotok.compute.stashing import open_stashing
from audiotok.errors import AudiotokError
from audiotok.ingest.partitions import IN_FLIGHT
from audiotok.ingest.step import Sources
from audiotok.io import downloads
from audiotok.io.scratch import scratch_folder
from audiotok.merge.step import Merging
from audiotok.models.checkpoints import Pins
from audiotok.pairs.step import Pairing
from audiotok.pipeline.edited_code import EditedCode
from audiotok.pipeline.wiring import Wiring, wire
from audiotok.probe.slicing import in_slices
from audiotok.probe.stages import Digest, Form, Probe
from audiotok.probe.step import Probing
from audiotok.publish.contents import Publishing
from audiotok.recipe import GivenRecipe, Recipe, load_recipe
from audiotok.settings.plugins import guarding
from audiotok.store import rivals
from audiotok.store.cache import Cache
from audiotok.store.leases import later_than_stored, leased, new_id
from audiotok.store.versions import Store
from audiotok.workers.base import Workers
from audiotok.workers.cluster import Cluster
from audiotok.workers.jobs import PackedStage
from audiotok.workers.pool import Pool


def step_names(recompute: Sequence[str]) -> list[str]:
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
        recipe: GivenRecipe,
        recompute: Sequence[str] = (),
        limit: int | None = None,
        *,
        dry: bool = False,
        workers: Workers | None = None,
    ) -> None:
        self.recipe = it = load_recipe(recipe)
        recompute = step_names(recompute)
        check_options(it, recompute, limit)
        self._export_folders = it.export_folders()
        self.store = Store(it.store)
        self.id = later_than_stored(new_id(), self.store.uri)
        self._at_start = rivals.state_of(self.store)
        wiring = wire(it, pins := Pins(f"{self.store.uri}/models"), recompute)
        for export in it.exports:
            with guarding(type(export), f"The {export.format} export failed its check"):
                export.prepare({stage.name: stage.description() for stage in wiring.stages}, pins)
        self.filters, self.notes = wiring.filters, wiring.notes
        self.cutting, self.rounds = wiring.cutting, wiring.rounds
        self.measures = [entry for entries, _ in self.rounds for entry in entries]
        self.others = [entry for entry in wiring.entries if entry not in self.measures]
        cut_sources, cutters = (self.cutting.sources, self.cutting.stages) if self.cutting else ((), [])
        mines_clips = any(not table.table for table in it.pairs)  # and so reads each one's columns
        self.probing = Probing(Digest(), Form(), Probe(), wiring.ready_made, recompute, cut_sources, not mines_clips)
        stages = [self.probing.digest, self.probing.form, self.probing.probe, *cutters, *wiring.stages]

        with ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder())
            self.progress = stack.enter_context(Progress(stages))
            lease = stack.enter_context(ExitStack())  # ends after the workers, so that no job writes without it
            stashes = stack.enter_context(ExitStack())  # as does this
            if workers is None:
                workers = (
                    Cluster(it.cluster, it.device, it.workers)
                    if it.cluster and not dry
                    else Pool(it.device, it.workers)
                )
            stack.callback(workers.close)
            wants = [stage.want for stage in wiring.stages if stage.want and not dry]
            stashing = stashes.enter_context(open_stashing(wants, workers.stash_bytes, scratch))
            self.computer = Computer(
                self.store.uri, scratch if dry else self.store.uri, scratch, self.id, workers, self.progress, stashing
            )
            stack.callback(self.computer.close)
            cache = Cache(self.store.uri, scratch if dry else None)
            cache.used.update(map(index_name, stages))
            self._share_out(wiring, recompute, limit, cache, scratch)
            self._edited_code = EditedCode(f"{self.store.uri}/models", wiring.entries, self.computer.has_used)
            self._is_whole_run = limit is None and not dry
            if not dry:
                unknown = [stage for stage in stages if stage.has_model and not self.computer.has_used(stage)]
                workers.check(list(map(PackedStage.of, unknown)))
                self.store.create()
                lease.enter_context(leased(self.store.uri, self.id))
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
        self, wiring: Wiring, recompute: Sequence[str], limit: int | None, cache: Cache, scratch: str
    ) -> None:
        recipe = self.recipe
        self.sources = Sources(
            readers=wiring.readers,
            filters=wiring.filters.after_ingest,
            empty_captions=recipe.filters.get("require_caption") is False
            or any(it.amends == "captions" for it in wiring.entries),
            limit=limit,
            forced="ingest" in recompute,
            # All that is in flight must stay in the half of the download cache that is sure to be there.
            most_remote_bytes=math.inf if recipe.cluster else downloads.limit_bytes() / 2 / (IN_FLIGHT + 1),
            in_slices=partial(in_slices, self.probing, self.computer),
            cache=cache,
            scratch=scratch,
            counted=self.progress.expect,
            export_folders=self._export_folders,
        )
        self.merging = Merging(
            stages=wiring.stages,
            columns=wiring.columns,
            splits=recipe.splits,
            held_out=wiring.held_out,
            named_ids=() if limit else wiring.filters.named_ids,
            duplicates=recipe.duplicates,
            has_spans_cut=any(source.cut_by for source in recipe.sources),
            prints_key=results_folder(self.probing.probe),
            forced="probe" in recompute,
            cache=cache,
        )
        self.pairing = Pairing(
            tables=wiring.pair_tables,
            scores=wiring.scores,
            tokens=wiring.pair_tokens,
            more_tokens=wiring.more_pair_tokens,
            splits=recipe.splits,
            forced="pairs" in recompute,
            store=self.store,
            cache=cache,
            scratch=scratch,
        )
        as_run = recipe.model_copy(update={"pairs": list(wiring.pair_tables.values())}).model_dump()
        self.publishing = Publishing(
            store=self.store,
            run_id=self.id,
            stages=wiring.stages,
            columns=wiring.columns,
            about={"contents": sorted(recipe.contents()), "constants": wiring.constants, "recipe": as_run},
            gates=recipe.gates,
            at_start=self._at_start,
            forced=any(it.forced for it in wiring.entries) or bool(wiring.ready_made and self.pairing.forced),
            cache=cache,
        )
