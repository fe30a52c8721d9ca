"""Everything that one run holds open."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal, Self, get_args

from audiotok.errors import AudiotokError
from audiotok.ingest.sources import name_origins, open_readers
from audiotok.io import files
from audiotok.io.database import open_database
from audiotok.models.checkpoints import Pins
from audiotok.pipeline.index import Index, results_folder
from audiotok.pipeline.rates import Rates
from audiotok.recipe import Recipe, load_recipe
from audiotok.stages.base import Reads, Stage
from audiotok.stages.probe import Digest, Probe
from audiotok.stages.ready_made import ReadyMadeTokens
from audiotok.store.leases import leased, new_id
from audiotok.store.versions import Store
from audiotok.workers.cluster import Cluster
from audiotok.workers.pool import Pool

Step = Literal["ingest", "probe", "mel", "codec", "clap", "pairs"]

_STEP_OF_STAGE = {"digest": "probe", "tokens": "pairs", "clap_audio": "clap", "clap_score": "clap"}


def check_options(recipe: Recipe, recompute: Sequence[str], limit: int | None) -> None:
    steps = [step for step in get_args(Step) if step in {"ingest", "probe", *recipe.contents()}]
    if unknown := [step for step in recompute if step not in steps]:
        raise AudiotokError(f"Cannot recompute '{unknown[0]}': this recipe's stages are {', '.join(steps)}.")
    if limit is not None and limit < 1:
        raise AudiotokError(f"The row limit is {limit}; it should be 1 or more.")


class Run:
    """Making one checks the recipe, its tables and its models, and only then writes to the store.

    A `dry` run reads the store as any other does, and writes to its scratch folder instead.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str],
        recompute: Sequence[str] = (),
        limit: int | None = None,
        *,
        dry: bool = False,
    ) -> None:
        self.recipe = load_recipe(recipe)
        self.recompute = set(recompute)
        self.limit = limit
        self.id = new_id()
        self.computed: Counter[str] = Counter()
        check_options(self.recipe, recompute, limit)
        self.store = Store(self.recipe.store)
        self.rates = Rates(self.store.uri)
        self.cache_used: set[str] = set()
        self.origins = name_origins(self.recipe)
        self.readers = open_readers(self.recipe, self.origins)
        pins = Pins(f"{self.store.uri}/models")
        ready_made = [ReadyMadeTokens(table.tokens) for table in self.recipe.pairs[:1] if table.tokens]
        self.stages: list[Stage[Any]] = [Digest(), Probe(), *ready_made, *self.recipe.stages.build(pins)]

        with ExitStack() as stack:
            self.db = stack.enter_context(open_database())
            self.output = self.db.scratch if dry else self.store.uri
            hardware = self.recipe.device, self.recipe.workers
            self.pool = Cluster(self.recipe.cluster, *hardware) if self.recipe.cluster and not dry else Pool(*hardware)
            stack.callback(self.pool.close)
            if not dry:
                models = [stage for stage in self.stages if stage.has_model]
                self.pool.check([it for it in models if not files.kind(f"{self.store.uri}/{results_folder(it)}")])
                self.store.create()
                stack.enter_context(leased(self.store.uri, self.id))
                pins.save()
            self.indexes = {stage.name: Index(self.db, self.store.uri, stage) for stage in self.stages}
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._stack.close()

    def reading(self, *kinds: Reads) -> list[Stage[Any]]:
        return [stage for stage in self.stages if stage.reads in kinds]

    def is_forced(self, stage: Stage[Any]) -> bool:
        return _STEP_OF_STAGE.get(stage.name, stage.name) in self.recompute

    def cached(self, step: str, key: str) -> str:
        """Where a step's table is kept."""
        self.cache_used.add(f"{step}-{key}.parquet")
        uri = f"{self.store.uri}/cache/{step}-{key}.parquet"
        return uri if self.output == self.store.uri or files.kind(uri) else f"{self.output}/{step}-{key}.parquet"
