"""Get the speaker turns of recordings, from their RTTM files or else from the segmentation model.

A *stage* is a computation whose results are stored. Its input table has the columns `key`, under which a result is
stored, and `wanted`, which is true for the rows to compute. Its results have `reason` and `detail` if it failed.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.ingest.sidecars import SidecarFile
from audiotok.io.scratch_tables import with_columns
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.cut.cut_config import CutConfig, TurnStages
from audiotok.steps.cut.model_work import ModelWork
from audiotok.steps.cut.sidecar_inputs import with_sidecars
from audiotok.steps.probe.probe_records import PartitionProber

_NOT_YET_SEGMENTED_WARNING = (
    "Recordings that this plan cuts without regard to speakers, since their turns are yet to be found "
    "(`plan --measure` finds them)"
)


class RecordingTurns(NamedTuple):
    """The turns of one recording."""

    turns: str | BadInput | None  # the JSON form of a `SpeakerTurns`, or None if the model has yet to run
    warnings: Sequence[str] = ()
    rttm_file: SidecarFile | None = None
    segmentation: ModelWork = ModelWork()


def read_turns(
    recordings: pa.Table, files: Sequence[SidecarFile], stages: TurnStages, config: CutConfig, prober: PartitionProber
) -> list[RecordingTurns]:
    """Return the turns in each recording's RTTM file. `recordings` has the voice activity detector's inputs."""
    inputs = with_sidecars(recordings, files)
    inputs = with_columns(inputs, {"sidecar_name": pa.array([file.name for file in files], pa.string())})
    results = prober.get_or_compute(stages.from_rttm, inputs, config.recompute).to_pylist()
    return [
        RecordingTurns(_error_in(result) or result["turns"], json.loads(result["warnings"] or "[]"), file)
        for file, result in zip(files, results, strict=True)
    ]


def find_turns(
    recordings: pa.Table, stages: TurnStages, config: CutConfig, prober: PartitionProber, runner: StageRunner
) -> list[RecordingTurns]:
    """Return the turns that the model finds in each recording. `recordings` is as for `read_turns`."""
    if config.may_run_slow_models:
        segmentations = prober.get_or_compute(stages.segmentation, recordings, config.recompute)
        is_missing = pa.repeat(False, len(recordings))
    else:
        segmentations, is_missing = runner.find_missing(stages.segmentation, recordings, config.recompute)
    turns = prober.get_or_compute(stages.from_model, recordings, config.recompute)["turns"].to_pylist()
    errors = map(_error_in, segmentations.select(["reason", "detail"]).to_pylist())

    found = []
    for row, error in enumerate(errors):
        if is_missing[row].as_py():
            work = ModelWork(total=1, missing=1, missing_seconds=recordings["seconds"][row].as_py())
            found.append(RecordingTurns(None, [_NOT_YET_SEGMENTED_WARNING], segmentation=work))
        else:
            found.append(RecordingTurns(error or turns[row], segmentation=ModelWork(total=1)))
    return found


def _error_in(result: dict[str, str]) -> BadInput | None:
    return BadInput(result["reason"], result["detail"]) if result["reason"] else None
