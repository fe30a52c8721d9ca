"""Find, check and embed the audio with which clips are compared: the rows' references, and the voices' examples.

A row's *reference* is the file that its `reference` column names. A *voice* is a name in the recipe's `voices`, and its
*examples* are audio files. All of these files are hashed and probed as clips are, and their embeddings are stored with
those of the clips. `content` is the hash of a file's audio, and `verdict` is null unless the file cannot be used.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.file_locator import FileLocator
from audiotok.io.scratch_tables import REJECTION_TYPE, with_columns
from audiotok.models.speech.speakers.embedder import Embedding, unit_length
from audiotok.runtime.run_stage_group import result_rejections
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.speaker_stages import EMBEDDING_FIELD
from audiotok.steps.probe.probe_records import PartitionProber
from audiotok.steps.speakers.speaker_group import SpeakerGroup

# The columns of a record that the probe and a stage's job read.
_FILE_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("path", "cell", "mark", "digest", "archive_key"), pa.string()),
        **dict.fromkeys(("size", "channel"), pa.int64()),
        **dict.fromkeys(("start_s", "end_s"), pa.float64()),
        "ready_made": pa.bool_(),
        "verdict": REJECTION_TYPE,
    }
)


class ReferenceEmbedder:
    """The object that checks and embeds references and examples for one partition."""

    def __init__(self, group: SpeakerGroup, prober: PartitionProber, runner: StageRunner) -> None:
        self._group = group
        self._prober = prober
        self._runner = runner

    def find_references(self, records: pa.Table) -> pa.Table:
        """Return a row that describes each record's reference. It is all null if the record has none or is not wanted.

        `records` has the columns `wanted`, `reference_uri` and `reference_cell`.
        """
        uris = pc.if_else(records["wanted"], records["reference_uri"], None)
        locations = list(zip(uris.to_pylist(), records["reference_cell"].to_pylist(), strict=True))
        distinct_locations = sorted({(uri, cell) for uri, cell in locations if uri}, key=str)
        locator = FileLocator()
        files = pa.Table.from_pylist([_locate(locator, *location) for location in distinct_locations], _FILE_SCHEMA)
        files = self._probe(with_columns(files, self._prober.digest_files(files)))
        index_by_location = {location: index for index, location in enumerate(distinct_locations)}
        return files.take(pa.array([index_by_location.get(location) for location in locations], pa.int64()))

    def embed(self, files: pa.Table) -> list[Embedding | BadInput]:
        """Return the embedding of each file that was probed and accepted, or the reason why it has none."""
        stage = self._group.embed_references
        inputs = with_columns(files, {"key": files["content"], "wanted": pa.repeat(True, len(files))})
        results = self._prober.get_or_compute(stage, inputs, self._group.recompute)
        rejections = result_rejections(results).to_pylist()
        embeddings = iter(self._runner.read_arrays(stage, results.filter(results["reason"].is_null()), EMBEDDING_FIELD))
        return [BadInput(error["reason"], error["detail"]) if error else next(embeddings) for error in rejections]

    def embed_voices(self) -> dict[str, Embedding]:
        """Return each voice's embedding, which is the mean of its examples'. Raise AudiotokError for a bad example."""
        assert self._group.compare
        examples = sorted(self._group.compare.examples, key=lambda example: example.digest)
        rows = [_file_row(example.uri, None, example.stat) | {"digest": example.digest} for example in examples]
        files = self._probe(pa.Table.from_pylist(rows, _FILE_SCHEMA))
        for example, verdict in zip(examples, files["verdict"].to_pylist(), strict=True):
            if verdict:
                raise _bad_example_error(example.name, example.uri, verdict["detail"])

        embeddings_by_voice: dict[str, list[Embedding]] = {name: [] for name in self._group.voice_names}
        for example, embedding in zip(examples, self.embed(files), strict=True):
            if isinstance(embedding, BadInput):
                raise _bad_example_error(example.name, example.uri, embedding.detail)
            embeddings_by_voice[example.name].append(embedding)
        return {name: unit_length(np.mean(embeddings, axis=0)) for name, embeddings in embeddings_by_voice.items()}

    def _probe(self, files: pa.Table) -> pa.Table:
        """Decode files that have a `digest`, and add their `content` and `seconds`. Reject silent and overlong ones."""
        measured = self._prober.measure(files, cache_audio=False)
        max_seconds = self._group.embed.longest_seconds
        too_long = pa.scalar(("too_long", f"it is over {max_seconds:,.0f} s", True), REJECTION_TYPE)
        silent = pa.scalar(("silent", "it is silent", True), REJECTION_TYPE)
        verdicts = pc.coalesce(
            measured["verdict"],
            pc.if_else(pc.greater(measured["seconds"], max_seconds), too_long, None),
            pc.if_else(pc.equal(measured["peak"], 0), silent, None),
        )
        return with_columns(
            files, {"content": measured["content"], "seconds": measured["seconds"], "verdict": verdicts}
        )


def _locate(locator: FileLocator, uri: str, cell: str | None) -> dict[str, Any]:
    try:
        path, stat = locator.find(uri)
    except BadInput as error:
        return {"ready_made": False, "verdict": {"reason": error.reason, "detail": error.detail, "broken": True}}
    return _file_row(path, cell, stat)


def _file_row(path: str, cell: str | None, stat: tuple[int, str]) -> dict[str, Any]:
    size, etag = stat
    return {"path": path, "cell": cell, "size": size, "mark": etag, "ready_made": False}


def _bad_example_error(name: str, uri: str, detail: str) -> AudiotokError:
    return AudiotokError(f"The voice {name} has an unusable example, {uri}: {detail}.")
