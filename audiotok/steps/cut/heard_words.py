"""Get the words of whole recordings from Whisper, which transcribes them one window at a time.

A *window* is up to 30 s of a recording. A *stage* is a computation whose results are stored. Its input table has the
columns `key`, under which a result is stored, and `wanted`, which is true for the rows to compute.
"""

import json
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.errors import BadInput
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import with_columns
from audiotok.models.speech.vad import FRAME_MS
from audiotok.runtime.stage_inputs import result_keys
from audiotok.runtime.stage_runner import StageRunner
from audiotok.runtime.workers.jobs import AUDIO_COLUMNS
from audiotok.steps.cut.cut_config import CutConfig, WordStages
from audiotok.steps.cut.model_work import ModelWork
from audiotok.steps.probe.probe_records import PartitionProber

# A window's `content` is a hash of its recording's hash and its times.
_WINDOW_SQL = """
    * REPLACE (
        md5(concat_ws(' ', content, 'window', start_ms, end_ms)) AS content,
        start_ms / 1000 AS start_s,
        end_ms / 1000 AS end_s,
        (end_ms - start_ms) / 1000 AS seconds
    )"""


class HeardRecording(NamedTuple):
    """What Whisper heard in one recording."""

    # The JSON text that `FindWords` stored for each window, or the first error among the windows. This is None if the
    # words are not needed, or if Whisper has yet to run on some window.
    words: list[str] | BadInput | None
    windows: ModelWork


def get_heard_words(
    recordings: pa.Table,
    needs_words: pa.ChunkedArray,
    stages: WordStages,
    config: CutConfig,
    prober: PartitionProber,
    runner: StageRunner,
) -> list[HeardRecording]:
    """Count each recording's windows, and get the words of the recordings for which `needs_words` is true.

    `recordings` is the table of inputs that the voice activity detector was run on.
    """
    stored_windows = prober.get_or_compute(stages.windows, recordings, config.recompute)["windows"]
    windows_by_recording = [json.loads(text or "[]") for text in stored_windows.to_pylist()]
    needed_windows: list[list[list[int]]] = [
        windows if is_needed else []
        for windows, is_needed in zip(windows_by_recording, needs_words.to_pylist(), strict=True)
    ]
    inputs = _window_inputs(recordings, needed_windows, stages)
    if config.may_run_slow_models:
        found_speech = _found_speech(recordings, needed_windows, stages, runner)
        inputs = with_columns(inputs, {"found_speech": found_speech})
        results = prober.get_or_compute_with_own_audio(stages.words, inputs, config.recompute)
        is_missing = pa.repeat(False, len(inputs))
    else:
        results, is_missing = runner.find_missing(stages.words, inputs, config.recompute)

    heard = []
    end = 0
    for windows, is_needed in zip(windows_by_recording, needs_words.to_pylist(), strict=True):
        if not is_needed:
            heard.append(HeardRecording(None, ModelWork(len(windows))))
            continue
        own_rows = slice(end, end + len(windows))
        end = own_rows.stop
        missing_seconds = inputs["seconds"][own_rows].filter(is_missing[own_rows])
        counts = ModelWork(len(windows), len(missing_seconds), pc.sum(missing_seconds).as_py() or 0)
        heard.append(HeardRecording(None if counts.missing else _words_or_error(results[own_rows]), counts))
    return heard


def _window_inputs(recordings: pa.Table, windows_by_recording: list[list[list[int]]], stages: WordStages) -> pa.Table:
    """Return a table of inputs with a row for each window, which is given as its start and end in milliseconds."""
    counts = [len(windows) for windows in windows_by_recording]
    times_ms = np.array([window for windows in windows_by_recording for window in windows], np.int64).reshape(-1, 2)
    inputs = recordings.select(["content", "gain_db", "row_language", "seconds", "wanted", *AUDIO_COLUMNS])
    inputs = inputs.take(np.repeat(np.arange(len(recordings)), counts))
    inputs = with_columns(inputs, {"start_ms": pa.array(times_ms[:, 0]), "end_ms": pa.array(times_ms[:, 1])})
    inputs = select_in_memory(_WINDOW_SQL, inputs)
    return with_columns(inputs, {"key": result_keys(stages.words, inputs)})


def _found_speech(
    recordings: pa.Table, windows_by_recording: list[list[list[int]]], stages: WordStages, runner: StageRunner
) -> pa.Array:
    """Return, for each window, the bytes of the `strengths` that `FindSpeech` stored for the frames inside it.

    A frame's *strength* is its level in dB, raised if it has speech.
    """
    find_speech = stages.windows.find_speech
    stored = runner.find(find_speech, result_keys(find_speech, recordings))
    cells = []
    for row, windows in enumerate(windows_by_recording):
        if windows:
            [strengths] = runner.read_arrays(find_speech, stored[row : row + 1], "strengths")
            cells += [strengths[math.ceil(start / FRAME_MS) : end // FRAME_MS].tobytes() for start, end in windows]
    return pa.array(cells, pa.binary())


def _words_or_error(window_results: pa.Table) -> list[str] | BadInput:
    """Return the stored text of each of a recording's windows, or the first error among them."""
    failed = window_results.filter(window_results["reason"].is_valid())
    if len(failed):
        return BadInput(failed["reason"][0].as_py(), failed["detail"][0].as_py())
    return list(window_results["heard"].to_pylist())
