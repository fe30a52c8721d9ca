"""Make the plan for cutting each recording, from the stages' stored results where there are any.

A recording is cut by the first of these that its source asks for and that it has: its text, its subtitles, its
sentences, its pauses. If the source asks for one voice per clip, each of those ways also gets the speakers' turns.

- A *record* is one use of a piece of audio. Its `verdict` is null while it is accepted, and `content` is the hash of
  its audio. `path` is the URI of its file. If that file is an archive or a table, `cell` says where in it the audio is.
- A *row* is an index into the table of records. A *source* is one of the recipe's inputs, such as a folder.
- A *sidecar* is a file beside a recording that says something about it, such as its subtitles.
- An *excerpt* is a part of a recording. It becomes an accepted clip unless it has a reject `reason`.
- A *stage* is a computation whose results are stored. Its input table has the columns `key`, under which a result is
  stored, and `wanted`, which is true for the rows to compute. Its results have `reason` and `detail` if it failed.
- *VAD* is voice activity detection. A *window* is up to 30 s of a recording, which Whisper transcribes.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.errors import BadInput
from audiotok.ingest.edits.read_edits import canonical_id
from audiotok.ingest.sidecar_names import SPEAKER_TURNS, SUBTITLES, TEXT
from audiotok.ingest.sidecars import SidecarFile, SidecarFinder
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import with_columns
from audiotok.models.speech.cutting import Excerpt
from audiotok.models.speech.vad import gain_for_quiet_audio
from audiotok.runtime.row_language import row_languages
from audiotok.runtime.stage_inputs import result_keys
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_config import CutConfig, TurnStages, WordStages
from audiotok.steps.cut.cut_guides import guides_as_json
from audiotok.steps.cut.heard_words import get_heard_words
from audiotok.steps.cut.model_work import ModelWork
from audiotok.steps.cut.recording_turns import RecordingTurns, find_turns, read_turns
from audiotok.steps.cut.sidecar_inputs import sidecar_table, with_sidecars
from audiotok.steps.probe.probe_records import FILE_KEY_SQL, PartitionProber

CUT_BY_VAD = "Silero VAD"
CUT_BY_WHISPER = "Whisper"
CUT_BY_SEGMENTATION = "The segmentation model"
# This is the key of a subtitle file's cuts. They depend on the length of the recording, which is given as `end_s`.
_SUBTITLES_KEY_SQL = f"md5(concat_ws(chr(0), {FILE_KEY_SQL}, end_s))"
# Null guides make the md5 null, which leaves the key as it was.
_KEY_WITH_GUIDES_SQL = "coalesce(md5(key || cut_guides), key)"

_NO_TEXT_WARNING = "Recordings that have no text file, and so get no captions from one"
_UNKNOWN_LANGUAGE_WARNING = "Recordings that are cut at pauses, because Whisper does not know their row's language"
_NOT_YET_TIMED_WARNING = (
    "Recordings that this plan cuts at pauses, since Whisper has yet to time their words (`plan --measure` runs it)"
)


class CutPlan(NamedTuple):
    """The plan for cutting one recording."""

    cut_by: str  # The name of the subtitle, text or RTTM file, or one of the `CUT_BY_` constants.
    excerpts: list[Excerpt] | BadInput  # This is an error if the recording cannot be cut.
    warnings: Sequence[str] = ()  # Plural phrases with no full stop. The summary counts the recordings that have each.
    sidecar_uris: Sequence[str] = ()  # The sidecars that the plan uses. The summary warns of the recording's others.
    text_use: Mapping[str, Any] | None = None  # How much of its text was read, if it was cut by one.
    windows: ModelWork | None = None  # This is set if it needs word times.
    segmentation: ModelWork | None = None  # This is set if it needs speaker turns. Its total is 0 with an RTTM file.

    def with_warning(self, warning: str) -> "CutPlan":
        return self._replace(warnings=[*self.warnings, warning])


class SourcePlanner:
    """The object that plans the cuts of one source's recordings in one table of records."""

    def __init__(
        self, records: pa.Table, source: str, config: CutConfig, prober: PartitionProber, runner: StageRunner
    ) -> None:
        self._config = config
        self._stages = config.sources[source]
        self._prober = prober
        self._runner = runner
        is_accepted_in_source = pc.and_(pc.equal(records["source"], source), records["verdict"].is_null())
        self._rows: list[int] = np.flatnonzero(is_accepted_in_source).tolist()
        self._records = records
        self._turns_by_row: dict[int, str] = {}  # as JSON
        if self._stages.by_words:
            self._records = with_columns(records, {"row_language": row_languages(records)})

    def plan_all(self, finder: SidecarFinder) -> dict[int, CutPlan]:
        """Return the plan of each of the source's accepted records, by row."""
        if not self._stages.turns or not self._rows:
            return self._plan_rows(self._rows, finder)
        turns_by_row, failed = self._get_turns(self._stages.turns, finder)
        self._turns_by_row = {row: found.turns for row, found in turns_by_row.items() if isinstance(found.turns, str)}
        plans = self._plan_rows([row for row in self._rows if row not in failed], finder)
        return failed | {row: _with_turns_used(plan, turns_by_row[row]) for row, plan in plans.items()}

    def _get_turns(
        self, stages: TurnStages, finder: SidecarFinder
    ) -> tuple[dict[int, RecordingTurns], dict[int, CutPlan]]:
        """Return the recordings' speaker turns, and a plan for each recording whose turns cannot be found."""
        recordings, failed = self._find_speech(self._rows)
        rttm_files: dict[int, SidecarFile] = {}
        for row, location in zip(self._rows, recordings.select(["path", "cell"]).to_pylist(), strict=True):
            try:
                if row not in failed and (file := finder.find(**location, kind=SPEAKER_TURNS)):
                    rttm_files[row] = file
            except BadInput as error:
                failed[row] = CutPlan("its speaker turns", error)
        other_rows = [row for row in self._rows if row not in failed and row not in rttm_files]

        def recordings_at(rows: Sequence[int]) -> pa.Table:
            return recordings.take(np.searchsorted(self._rows, rows))

        from_rttm = read_turns(
            recordings_at(list(rttm_files)), list(rttm_files.values()), stages, self._config, self._prober
        )
        from_model = find_turns(recordings_at(other_rows), stages, self._config, self._prober, self._runner)
        turns_by_row = dict(zip([*rttm_files, *other_rows], [*from_rttm, *from_model], strict=True))
        for row, (turns, _, rttm_file, _) in turns_by_row.items():
            if isinstance(turns, BadInput):
                failed[row] = CutPlan(rttm_file.name if rttm_file else CUT_BY_SEGMENTATION, turns)
        return turns_by_row, failed

    def _plan_rows(self, rows: Sequence[int], finder: SidecarFinder) -> dict[int, CutPlan]:
        """Find each recording's text or subtitles, and plan its cuts in the first way that applies to it."""
        settings = self._stages.settings
        plans: dict[int, CutPlan] = {}
        texts: dict[int, SidecarFile] = {}
        subtitles: dict[int, SidecarFile] = {}
        locations = self._take(rows).select(["path", "cell"]).to_pylist()
        for row, location in zip(rows, locations, strict=True):
            try:
                if settings.text and (file := finder.find(**location, kind=TEXT)):
                    texts[row] = file
                elif settings.subtitles and (
                    file := finder.find(**location, kind=SUBTITLES, language=settings.subtitle_language)
                ):
                    subtitles[row] = file
            except BadInput as error:
                plans[row] = CutPlan("its text" if error.reason == TEXT.reason else "its subtitles", error)
        other_rows = [row for row in rows if row not in plans and row not in texts and row not in subtitles]

        plans |= self._plan_by_subtitles(subtitles)
        if not self._stages.by_words:
            return plans | self._plan_at_pauses(other_rows)
        plans |= self._plan_by_words(list(texts), self._stages.by_words, texts)
        for row, plan in self._plan_by_words(other_rows, self._stages.by_words).items():
            plans[row] = plan.with_warning(_NO_TEXT_WARNING) if settings.text else plan
        return plans

    def _take(self, rows: Sequence[int]) -> pa.Table:
        return self._records.take(pa.array(rows, pa.int64()))

    def _compute(self, stage: Stage[Any], inputs: pa.Table) -> list[dict[str, Any]]:
        return list(self._prober.get_or_compute(stage, inputs, self._config.recompute).to_pylist())

    def _with_guides(self, inputs: pa.Table, rows: Sequence[int]) -> pa.Table:
        """Add the column `cut_guides` to the inputs of a stage that chooses cuts, and make it part of their keys."""
        guides = []
        for row, recording in zip(rows, self._take(rows).select(["id", "seconds"]).to_pylist(), strict=True):
            edited_spans = self._config.edited_spans.get(canonical_id(recording["id"]), ())
            guides.append(guides_as_json(self._turns_by_row.get(row), edited_spans, recording["seconds"]))
        inputs = with_columns(inputs, {"cut_guides": pa.array(guides, pa.string())})
        if not any(guides):
            return inputs
        [keys] = select_in_memory(_KEY_WITH_GUIDES_SQL, inputs.select(["key", "cut_guides"])).columns
        return with_columns(inputs, {"key": keys})

    def _find_speech(self, rows: Sequence[int]) -> tuple[pa.Table, dict[int, CutPlan]]:
        """Run the VAD on recordings. Return their table of inputs, and a plan for each one that it could not read.

        The table's `gain_db` raises a very quiet recording. Its `wanted` is false for the recordings that failed.
        """
        inputs = self._take(rows)
        gains = pa.array([gain_for_quiet_audio(rms) for rms in inputs["rms"].to_pylist()], pa.float64())
        inputs = with_columns(inputs, {"gain_db": gains, "wanted": pa.repeat(True, len(inputs))})
        inputs = with_columns(inputs, {"key": result_keys(self._config.speech, inputs)})
        results = self._compute(self._config.speech, inputs)
        failed = {
            row: _parse_plan(CUT_BY_VAD, result) for row, result in zip(rows, results, strict=True) if result["reason"]
        }
        return with_columns(inputs, {"wanted": pa.array([row not in failed for row in rows])}), failed

    def _plan_at_pauses(self, rows: Sequence[int]) -> dict[int, CutPlan]:
        if not rows:
            return {}
        inputs, failed = self._find_speech(rows)
        results = self._compute(self._stages.at_pauses, self._with_guides(inputs, rows))
        return {
            row: failed.get(row) or _parse_plan(CUT_BY_VAD, result) for row, result in zip(rows, results, strict=True)
        }

    def _plan_by_subtitles(self, files: Mapping[int, SidecarFile]) -> dict[int, CutPlan]:
        """Return the plans of the recordings that have these subtitle files, which are given by row."""
        if not files:
            return {}
        inputs = with_columns(sidecar_table(list(files.values())), {"end_s": self._take(list(files))["seconds"]})
        [keys] = select_in_memory(_SUBTITLES_KEY_SQL, inputs).columns
        # Every stage's input needs a `seconds` column. It is null here, because a subtitle file has no audio.
        no_seconds = pa.nulls(len(inputs), pa.float64())
        inputs = with_columns(inputs, {"wanted": pa.repeat(True, len(inputs)), "seconds": no_seconds, "key": keys})
        results = self._compute(self._stages.by_subtitles, self._with_guides(inputs, list(files)))
        return {
            row: _parse_plan(file.name, result)._replace(sidecar_uris=[file.uri])
            for (row, file), result in zip(files.items(), results, strict=True)
        }

    def _plan_by_words(
        self, rows: Sequence[int], stages: WordStages, texts: Mapping[int, SidecarFile] | None = None
    ) -> dict[int, CutPlan]:
        """Return plans that cut recordings by their `texts`, which are given by row, or else at their sentences."""
        if not rows:
            return {}
        languages = self._take(rows)["row_language"].to_pylist()
        language_by_row = dict(zip(rows, languages, strict=True))
        unknown_rows = [row for row in rows if stages.words.lacks_language(language_by_row[row])]
        plans = {
            row: plan.with_warning(_UNKNOWN_LANGUAGE_WARNING)
            for row, plan in self._plan_at_pauses(unknown_rows).items()
        }
        plans |= self._plan_known_languages([row for row in rows if row not in plans], stages, texts)
        if texts:
            plans = {row: plan._replace(sidecar_uris=[texts[row].uri]) for row, plan in plans.items()}
        return plans

    def _plan_known_languages(
        self, rows: Sequence[int], stages: WordStages, texts: Mapping[int, SidecarFile] | None
    ) -> dict[int, CutPlan]:
        """Do the work of `_plan_by_words` for recordings that Whisper can transcribe."""
        if not rows:
            return {}
        recordings, plans = self._find_speech(rows)
        stage: Stage[Any] = stages.at_sentences
        inputs = with_columns(recordings, {"key": result_keys(stages.words, recordings)})
        if texts:
            stage = stages.by_text
            inputs = with_sidecars(inputs, [texts[row] for row in rows])
        inputs = self._with_guides(inputs, rows)

        # The words are needed only by the recordings that have no stored plan.
        _, needs_words = self._runner.find_missing(stage, inputs, self._config.recompute)
        heard = get_heard_words(recordings, needs_words, stages, self._config, self._prober, self._runner)
        has_words = pa.array([isinstance(recording.words, list) for recording in heard])
        heard_words = [recording.words if isinstance(recording.words, list) else [] for recording in heard]
        inputs = with_columns(
            inputs, {"wanted": has_words, "heard_words": pa.array(heard_words, pa.list_(pa.string()))}
        )
        results = self._compute(stage, inputs)

        # Words are missing only if Whisper was not allowed to run. Those recordings are cut at pauses for now.
        untimed_rows = [row for row, recording in zip(rows, heard, strict=True) if recording.windows.missing]
        at_pauses = self._plan_at_pauses(untimed_rows)
        for row, recording, result in zip(rows, heard, results, strict=True):
            if row in plans:
                continue
            if row in at_pauses:
                plan = at_pauses[row].with_warning(_NOT_YET_TIMED_WARNING)
            elif isinstance(recording.words, BadInput):
                plan = CutPlan(CUT_BY_WHISPER, recording.words)
            else:
                plan = _parse_plan(texts[row].name if texts else CUT_BY_WHISPER, result)
            plans[row] = plan._replace(windows=recording.windows)
        return plans


def _with_turns_used(plan: CutPlan, turns: RecordingTurns) -> CutPlan:
    """Add to a plan what the summary says about the recording's speaker turns."""
    plan = plan._replace(warnings=[*plan.warnings, *turns.warnings], segmentation=turns.segmentation)
    if not turns.rttm_file:
        return plan
    cut_by = turns.rttm_file.name if plan.cut_by == CUT_BY_VAD else plan.cut_by
    return plan._replace(cut_by=cut_by, sidecar_uris=[*plan.sidecar_uris, turns.rttm_file.uri])


def _parse_plan(cut_by: str, result: Mapping[str, Any]) -> CutPlan:
    """Return the plan in one stored result of a cut stage. Only some stages have `warnings` and `text_use`."""
    if result["reason"]:
        return CutPlan(cut_by, BadInput(result["reason"], result["detail"]))
    excerpts = [Excerpt(*fields) for fields in json.loads(result["cuts"])]
    warnings = json.loads(result.get("warnings", "[]"))
    return CutPlan(cut_by, excerpts, warnings, text_use=json.loads(result.get("text_use", "null")))
