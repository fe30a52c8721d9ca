"""The prepare task, which opens the run before any other task starts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from audiotok.errors import is_permanent
from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.run_options import RunPart
from audiotok.tasks.policy import step_task

# The settings of a run that was opened before its flow started.
_early_config: ContextVar[RunConfig | None] = ContextVar("early_config", default=None)


@step_task()
def prepare(recipe: RecipeLike, recompute: Sequence[str], limit: int | None, part: RunPart | None = None) -> RunConfig:
    """Check the recipe, its tables and its models, and open the store."""
    # The run stays open in this process. The flow finds it by `run_id`, and closes it.
    return _early_config.get() or Run(recipe, recompute, limit, part=part).config


@contextmanager
def prepared_early(
    recipe: RecipeLike, recompute: Sequence[str], limit: int | None, part: RunPart | None
) -> Iterator[None]:
    """Do the prepare task's work now, which needs no server. A flow that starts inside the block uses the result.

    After a transient error, the work is left to the task, which has retries.
    """
    with ExitStack() as stack:
        try:
            run = stack.enter_context(Run(recipe, recompute, limit, part=part))
        except Exception as error:
            if is_permanent(error):
                raise
        else:
            token = _early_config.set(run.config)
            stack.callback(_early_config.reset, token)
        yield
