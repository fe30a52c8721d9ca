"""The prepare task, which opens the run before any other task starts."""

from collections.abc import Sequence

from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.run_options import RunPart
from audiotok.tasks.policy import step_task


@step_task()
def prepare(recipe: RecipeLike, recompute: Sequence[str], limit: int | None, part: RunPart | None = None) -> RunConfig:
    """Check the recipe, its tables and its models, and open the store."""
    # The run stays open in this process. The flow finds it by `run_id`, and closes it.
    return Run(recipe, recompute, limit, part=part).config
