"""Run the `speaker` stage on one partition: embed the clips, compare them with references, and name their speakers.

- A *partition* is a slice of the corpus that fits in memory. It has one *record* for each use of a piece of audio.
- A record's `verdict` is null while it is accepted. Its `content` is the hash of its audio.
- A *voice* is a name in the recipe's `voices`. A row's *reference* is the file that its `reference` column names.
- A *dry* run only looks the embeddings up in the store, and marks those that are missing.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve

from audiotok.errors import BadInput
from audiotok.io.scratch_tables import REJECTION_TYPE, Partition, with_columns
from audiotok.runtime.run_stage_group import StageGroupResults, run_stage_group
from audiotok.runtime.stage_inputs import result_keys
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage
from audiotok.stages.speaker_stages import CompareVoices
from audiotok.steps.cut.clip_speakers import CUT_FROM, fill_in_speakers
from audiotok.steps.probe.probe_records import PartitionProber, ProbeConfig
from audiotok.steps.speakers.names import ClipVoice, choose_names
from audiotok.steps.speakers.recording_groups import clips_to_group, name_groups
from audiotok.steps.speakers.references import ReferenceEmbedder
from audiotok.steps.speakers.speaker_group import SpeakerGroup

_RECORD_COLUMNS = [
    *("position", "source", "role", "verdict", "content", "seconds", "speaker", "group_name"),
    *("reference_uri", "reference_cell", CUT_FROM),
]


def identify_speakers(
    partition: Partition, group: SpeakerGroup, probe_config: ProbeConfig, runner: StageRunner, dry: bool = False
) -> StageGroupResults:
    """Return what `run_stage_group` would. If the group names clips, also replace `speaker` and `group_name`."""
    return _SpeakerStep(partition, group, PartitionProber(probe_config, runner, partition.number), runner, dry).run()


class _SpeakerStep:
    """The work of `identify_speakers` on one partition."""

    def __init__(
        self, partition: Partition, group: SpeakerGroup, prober: PartitionProber, runner: StageRunner, dry: bool
    ) -> None:
        self._partition = partition
        self._group = group
        self._prober = prober
        self._runner = runner
        self._dry = dry
        self._records = partition.read(_RECORD_COLUMNS)

    def run(self) -> StageGroupResults:
        group = self._group
        fault_column = f"{group.name}_fault"
        record_count = pc.count_distinct(self._records["position"]).as_py()
        for stage in group.inner_stages:
            self._runner.progress.add(stage.name, seen=record_count)

        verdicts = self._records["verdict"]  # null for the clips to embed
        if group.amends:
            verdicts = pc.if_else(clips_to_group(self._records), None, verdicts)
        results = self._run_stage(group.embed, {"verdict": verdicts})
        columns = {fault_column: results.read([fault_column])[fault_column]}
        if group.compare:
            compared, reference_columns = self._compare(group.compare, pc.coalesce(verdicts, columns[fault_column]))
            columns["reference_content"] = reference_columns["reference_content"]
            columns[fault_column] = pc.coalesce(columns[fault_column], reference_columns["bad_reference"])
            results = evolve(
                results,
                files=(*results.files, *compared.files),
                missing_columns=(*results.missing_columns, *compared.missing_columns),
                reused=results.reused and compared.reused,
            )
        if group.amends:
            columns |= fill_in_speakers(self._records, self._choose_names(results, verdicts), group.split_by_speaker)
        self._prober.close()
        return evolve(results, files=results.add_columns(pa.table(columns)))

    def _run_stage(self, stage: Stage[Any], columns: dict[str, Any]) -> StageGroupResults:
        """Run one of the group's stages on the partition, with `columns` in place of its own."""
        # A voice does not depend on loudness. With no gain, a new loudness target embeds no clip again.
        no_gain = {"gain_db": pa.nulls(len(self._records), pa.float64())}
        inputs = Partition(self._partition.number, self._partition.add_columns(pa.table(columns | no_gain)))
        return run_stage_group(inputs, replace(self._group, stages=[stage]), self._runner, self._dry)

    def _compare(self, stage: CompareVoices, verdicts: pa.ChunkedArray) -> tuple[StageGroupResults, dict[str, Any]]:
        """Compare the clips that have no verdict. Also return the columns `reference_content` and `bad_reference`."""
        embedder = ReferenceEmbedder(self._group, self._prober, self._runner)
        is_in_sources = pc.is_in(self._records["source"], pa.array(self._group.sources, pa.string()))
        inputs = with_columns(self._records, {"wanted": pc.and_(verdicts.is_null(), is_in_sources)})
        references = embedder.find_references(inputs)
        errors = [verdict["detail"] if verdict else None for verdict in references["verdict"].to_pylist()]
        reference_contents = pc.if_else(references["verdict"].is_null(), references["content"], None)
        wanted = pc.and_(inputs["wanted"], references["verdict"].is_null())
        inputs = with_columns(inputs, {"wanted": wanted, "reference_content": reference_contents})

        # The references and the voices are embedded only for the comparisons that are not stored.
        inputs = with_columns(inputs, {"key": result_keys(stage, inputs)})
        _, is_missing = self._runner.find_missing(stage, inputs, self._group.recompute)
        reference_embeddings: list[bytes | None] = [None] * len(inputs)
        if pc.any(is_missing).as_py() and not self._dry:
            stage = copy(stage)
            stage.embedding_by_voice = embedder.embed_voices()
            rows = np.flatnonzero(pc.and_(is_missing, reference_contents.is_valid()))
            for row, embedding in zip(rows, embedder.embed(references.take(rows)), strict=True):
                if isinstance(embedding, BadInput):
                    errors[row] = embedding.detail
                else:
                    reference_embeddings[row] = embedding.tobytes()

        bad_references = pa.array([_reference_rejection(error) for error in errors], REJECTION_TYPE)
        columns = {
            "verdict": pc.coalesce(verdicts, bad_references),
            "reference": pa.array(reference_embeddings, pa.binary()),
            "reference_content": reference_contents,
        }
        return self._run_stage(stage, columns), columns | {"bad_reference": bad_references}

    def _choose_names(self, results: StageGroupResults, verdicts: pa.ChunkedArray) -> pa.Array:
        """Return the name of the speaker of each clip that has no verdict and no speaker, and null for the others."""
        records = self._records
        is_unnamed_clip = pc.and_(pc.equal(records["role"], "clip"), records["speaker"].is_null())
        rows = np.flatnonzero(pc.and_(is_unnamed_clip, verdicts.is_null()))

        def result_values(column: str) -> list[Any]:
            return list(results.read([column])[column].take(rows).to_pylist())

        nearest_voices: list[Any] = [None] * len(rows)
        similarities = nearest_voices
        if compare := self._group.compare:
            nearest_voices = result_values(f"{compare.name}_voice")
            similarities = result_values(f"{compare.name}_voice_similarity")
        [consistency] = (column for column in self._group.columns if column.field == "voice_consistency")
        consistencies = result_values(consistency.in_records)
        group_names = map(name_groups(records, self._group, self._runner).get, rows.tolist())
        seconds = records["seconds"].take(rows).to_pylist()
        clips = list(map(ClipVoice, nearest_voices, similarities, consistencies, group_names, seconds))

        speakers = np.full(len(records), None)
        speakers[rows] = choose_names(clips, self._group.min_similarity)
        return pa.array(speakers, pa.string())


def _reference_rejection(error: str | None) -> tuple[str, str, bool] | None:
    return ("bad_reference", f"its reference cannot be used: {error}", True) if error else None
