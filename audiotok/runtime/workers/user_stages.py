"""Run a stage class that a user wrote, so that a mistake in it fails the run at once and names the clip."""

from collections.abc import Iterator, Sequence
from typing import Any

from audiotok.audio.references import AudioRef
from audiotok.errors import AudiotokError, BadInput, wrap_plugin_errors
from audiotok.io.user_values import short_repr
from audiotok.stages.base import ClipStage, Result, Stage
from audiotok.stages.result_checks import validate_result

_NO_MORE = object()


def _name_of(stage_input: Any) -> str:
    parts = stage_input if type(stage_input) is tuple else [stage_input]
    clips = [part.uri for part in parts if isinstance(part, AudioRef)]
    return clips[0] if clips else short_repr(stage_input)


def process_with_checks(stage: Stage[Any], batch: Sequence[Any]) -> Iterator[Result | BadInput]:
    """Yield what `stage.process` yields, each result checked against the stage's schema."""
    outcomes: Iterator[Any] | None = None
    for count, stage_input in enumerate(batch, 1):
        name = _name_of(stage_input)
        # A stage may take its whole batch before it gives the first result.
        is_ambiguous = count == 1 and len(batch) > 1 and not isinstance(stage, ClipStage)
        with wrap_plugin_errors(f"The stage {stage.name} failed on {name}{', or later in its batch' * is_ambiguous}"):
            outcomes = outcomes or iter(stage.process(batch))
            outcome = next(outcomes, _NO_MORE)
            has_too_many = count == len(batch) and next(outcomes, _NO_MORE) is not _NO_MORE

        if outcome is _NO_MORE or has_too_many:
            raise AudiotokError(
                f"The stage {stage.name} gave too {'many' if has_too_many else 'few'} results for the batch that holds "
                f"{name}. It should yield one result or BadInput for each input, in order."
            )
        try:
            checked = outcome if isinstance(outcome, BadInput) else validate_result(stage.schema, outcome)
        except ValueError as error:
            raise AudiotokError(f"For {name}, the stage {stage.name} gave {error}.") from error
        yield checked
