"""Read and check the options that a run is started with, such as `--recompute`, `--only` and `--shard`."""

from collections.abc import Sequence
from dataclasses import dataclass

from attrs import frozen

from audiotok.errors import AudiotokError
from audiotok.ingest.corpus_shard import CorpusShard
from audiotok.pipeline.recipe import Recipe

# `--only` takes these two words as well as the names of steps. `run_part.py` says what they stand for.
CPU = "cpu"
GPU = "gpu"


@frozen
class RunPart:
    """The part of the work that a run is limited to. Such a run publishes nothing."""

    only: Sequence[str] = ()  # If this is empty, all the stages run.
    shard: CorpusShard | None = None
    # The number of shards among which the GPU work will be divided. With `only: cpu`, the summary says which of them
    # have work left.
    gpu_runs: int = 1

    def asks_for(self, word: str, recipe: Recipe) -> bool:
        """Return True if `only` has the word `cpu` or `gpu`, and the recipe has no stage of that name."""
        return word in self.only and word not in recipe.stages


@dataclass(frozen=True)
class RunOptions:
    """The options that a run was started with."""

    recompute: Sequence[str]  # the steps and stages whose stored results are ignored
    limit: int | None  # read only this many rows of each source, and publish nothing
    dry: bool  # write to the scratch folder, and not to the store
    part: RunPart | None = None


def parse_step_names(recompute: Sequence[str]) -> list[str]:
    """Split step names at commas and spaces: ["mel, codec", "clap"] gives ["mel", "codec", "clap"]."""
    text = recompute if isinstance(recompute, str) else " ".join(recompute)
    return text.replace(",", " ").split()


def parse_part(only: Sequence[str], shard: str | None, override_gates: bool = False) -> RunPart | None:
    """Return the part that the options `only` and `shard` describe, or None if they ask for the whole run."""
    if isinstance(shard, str) and not shard.strip():  # an empty box of Prefect's form
        shard = None
    part = RunPart(parse_step_names(only or ()), None if shard is None else CorpusShard.parse(shard))
    if not part.only and not part.shard:
        return None
    if override_gates:
        raise AudiotokError("A run with `only` or `shard` publishes nothing, so it has no gates to override.")
    return part


def check_options(recipe: Recipe, recompute: Sequence[str], limit: int | None, part: RunPart | None = None) -> None:
    """Raise AudiotokError if an option names a step that the recipe does not have, or if `limit` is below 1."""
    partition_steps = ["probe", *recipe.stages]  # These need only one partition of the corpus at a time.
    if any(source.cut for source in recipe.sources):
        partition_steps.append("cut")
    if recipe.loudness:
        partition_steps.append("loudness")

    steps = ["ingest", *partition_steps, *(["pairs"] if recipe.pairs else [])]
    for name in recompute:
        if name not in steps:
            raise AudiotokError(f"Cannot recompute '{name}': this recipe's stages are {', '.join(steps)}.")
    if limit is not None and limit < 1:
        raise AudiotokError(f"The row limit is {limit}; it should be 1 or more.")
    if part:
        _check_only(part, recipe, partition_steps)


def _check_only(part: RunPart, recipe: Recipe, steps: Sequence[str]) -> None:
    for name in part.only:
        if name not in (*steps, CPU, GPU):
            raise AudiotokError(f"Cannot run only '{name}': the choices are {', '.join([*steps, CPU])} and {GPU}.")
    if part.asks_for(CPU, recipe) and set(part.only) != {CPU}:
        raise AudiotokError(f"`only: {CPU}` stands for every step that needs no model. Give no other name with it.")
