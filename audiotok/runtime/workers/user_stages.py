"""Run a stage class that a user wrote, so that a mistake in it fails the run at once and names the clip.

A stage computes one result for each clip or caption, such as a clip's tokens. An outcome is what the stage yields for
one input: a result (a dict of column values), or a `BadInput` that rejects the input.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from audiotok.audio.references import AudioRef
from audiotok.errors import AudiotokError, BadInput, wrap_plugin_errors
from audiotok.io.user_values import short_repr
from audiotok.stages.base import ClipStage, Result, Stage
from audiotok.stages.result_checks import validate_result

_EXHAUSTED = object()  # the default for `next`, which shows that an iterator has ended


def process_with_checks(stage: Stage[Any], batch: Sequence[Any]) -> Iterator[Result | BadInput]:
    """Yield what `stage.process(batch)` yields, which should be one result or `BadInput` for each input.

    Raise AudiotokError, naming the input, if the stage has a programming error, yields too many or too few results, or
    yields a result that does not fit its schema.
    """
    outcomes: Iterator[Any] | None = None
    for index, stage_input in enumerate(batch):
        input_name = _describe_input(stage_input)
        failure_message = f"The stage {stage.name} failed on {input_name}"
        # A stage may process its whole batch before it yields the first result. A ClipStage never does.
        if index == 0 and len(batch) > 1 and not isinstance(stage, ClipStage):
            failure_message += ", or later in its batch"

        with wrap_plugin_errors(failure_message):
            if outcomes is None:  # the stage is started in this block, so that an error in the call is wrapped too
                outcomes = iter(stage.process(batch))
            outcome = next(outcomes, _EXHAUSTED)
            is_last_input = index == len(batch) - 1
            has_extra_outcome = is_last_input and next(outcomes, _EXHAUSTED) is not _EXHAUSTED

        if has_extra_outcome:
            raise _wrong_count_error(stage, "too many", input_name)
        if outcome is _EXHAUSTED:
            raise _wrong_count_error(stage, "too few", input_name)
        yield _validate_outcome(stage, outcome, input_name)


def _describe_input(stage_input: Any) -> str:
    """Return a name for an input in error messages: the URI of its audio if it has any, or else a short repr."""
    # A stage that reads several things, such as audio and a caption, gets them as a plain tuple.
    parts = stage_input if type(stage_input) is tuple else [stage_input]
    for part in parts:
        if isinstance(part, AudioRef):
            return part.uri
    return short_repr(stage_input)


def _wrong_count_error(stage: Stage[Any], how_many: str, input_name: str) -> AudiotokError:
    return AudiotokError(
        f"The stage {stage.name} gave {how_many} results for the batch that holds {input_name}. "
        "It should yield one result or BadInput for each input, in order."
    )


def _validate_outcome(stage: Stage[Any], outcome: object, input_name: str) -> Result | BadInput:
    """Return a rejection unchanged, or a result after checking it against the stage's schema."""
    if isinstance(outcome, BadInput):
        return outcome
    try:
        return validate_result(stage.schema, outcome)
    except ValueError as error:
        raise AudiotokError(f"For {input_name}, the stage {stage.name} gave {error}.") from error
