"""The task that comes before the picture."""

from collections.abc import Sequence

from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.tasks.policy import step_task


@step_task()
def prepare(recipe: RecipeLike, recompute: Sequence[str], limit: int | None) -> Run:
    """Check the recipe, its tables and its models, and open the store."""
    return Run(recipe, recompute, limit)
