"""The task that comes before the picture."""

from collections.abc import Sequence

from audiotok.ingest.step import Sources
from audiotok.pipeline.run import Run
from audiotok.recipe import GivenRecipe
from audiotok.tasks.policy import step


@step()
def prepare(recipe: GivenRecipe, recompute: Sequence[str], limit: int | None) -> tuple[Run, Sources]:
    """Check the recipe, its tables and its models, and open the store."""
    run = Run(recipe, recompute, limit)
    return run, run.sources
