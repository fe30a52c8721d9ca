"""The `webdataset` layout of the audio export, which packs the clips into numbered tar files.

Each clip is up to three members of a tar, with the same name before the suffix: its audio, its metadata (`.json`), and
its codec tokens (`.tokens.npy`) if the recipe has a codec.

A sample is all the members of one clip. A version is one immutable snapshot of a dataset. A stage is a computation that
runs on every clip, such as a codec. The store is the folder that keeps a dataset's versions and arrays. A dataset card
is a README.md that tells Hugging Face `datasets` how to load the tars.
"""

import io
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from audiotok.io.json_text import to_json
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.metadata_columns import MetadataColumns
from audiotok.outputs.exports.audio.parts_with_audio import RowWithAudio, write_parts_with_audio
from audiotok.outputs.exports.audio.write_clips import ClipAudio, clip_file_stem
from audiotok.outputs.exports.numbered_parts import changed_parts
from audiotok.outputs.exports.output_folder import OutputFolder, safe_file_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

TAR_OVERHEAD_BYTES = 4096  # for each clip: its members' headers, and their padding to whole blocks
_TAR_END_BYTES = 2 * tarfile.BLOCKSIZE  # A tar ends with two empty blocks, and is then padded to a whole record.
_MAX_BYTES_PER_SAMPLE = 2.01  # FLAC can be slightly larger than 16-bit PCM.
_BYTES_PER_TOKEN = 4
_MARGIN_SECONDS = 0.5  # added to each clip's length in the estimate of its size


class WrittenTars(NamedTuple):
    """The facts about the written tars that the export's summary and dataset card need."""

    clip_count: int
    member_types: dict[str, pa.DataType]  # the Arrow type of each member other than the audio, by its suffix
    types_can_be_inferred: bool  # True if the first row of each split is enough to infer every column's type


class _TarSample(NamedTuple):
    """Everything that is needed to write one clip to a tar."""

    audio: ClipAudio
    metadata_json: str
    token_location: dict[str, Any] | None  # where the clip's tokens are in the store, or None without a codec
    max_bytes: float  # an upper bound on the space that the clip takes in the tar


class _NonNullColumns:
    """A record of which columns have a value in any row, and which have one in the first row of each split."""

    def __init__(self) -> None:
        self._in_any_row: set[str] = set()
        self._in_first_row: dict[str, set[str]] = {}  # by split

    def add_row(self, split: str, row: dict[str, Any]) -> None:
        """Record which columns of one clip's metadata have a value. An empty list, or [None], counts as no value."""
        non_null = {name for name, value in row.items() if value not in (None, [], [None])}
        self._in_any_row |= non_null
        self._in_first_row.setdefault(split, non_null)  # Only the split's first row is recorded.

    def are_all_in_first_rows(self) -> bool:
        """Return True if each column that has a value in any row has one in the first row of every split."""
        return all(non_null == self._in_any_row for non_null in self._in_first_row.values())


def write_tars(
    version: Version,
    folder: OutputFolder,
    describe_audio: Callable[[Clip], ClipAudio],
    codec: str | None,
    max_tar_bytes: float,
) -> WrittenTars:
    """Write the version's clips to files named SPLIT-NUMBER.tar. `codec` names the stage whose tokens to include.

    Clips are assigned to tars by an upper bound on their size, which is known before any audio is encoded. So a tar of
    the previous export can be kept if its clips have not changed.

    `describe_audio` returns where a clip's audio is and how to encode it.
    """
    columns = MetadataColumns(version)
    codec_stage = version.stages[codec] if codec else {}  # the stage's description, such as its `frame_rate_hz`
    max_captions = max((len(clip["captions"]) for clip in version.rows("clips", ["captions"])), default=0)
    non_null_columns = _NonNullColumns()

    def samples() -> Iterator[tuple[str, _TarSample]]:
        """Yield the start of each clip's tar name and its sample, and record which of its columns have a value."""
        for clip in version.rows("clips"):
            metadata = _clip_metadata(clip, columns, max_captions)
            non_null_columns.add_row(clip["split"], metadata)
            audio = describe_audio(clip)
            metadata_json = to_json(metadata)
            token_location = clip[f"{codec}_at"] if codec else None
            max_bytes = _max_sample_bytes(clip["seconds"], audio.rate_hz, codec_stage, metadata_json)
            yield safe_file_name(clip["split"]), _TarSample(audio, metadata_json, token_location, max_bytes)

    # This groups the samples into files whose total `weigh` is at most `size`.
    tars = changed_parts(
        folder,
        samples(),
        size=max_tar_bytes - tarfile.RECORDSIZE - _TAR_END_BYTES,
        suffix=".tar",
        settings=codec_stage.get("folder"),  # The stage's folder in the store changes whenever its tokens do.
        weigh=lambda sample: sample.max_bytes,
        digits=6,
    )
    write_parts_with_audio(folder, tars, lambda row: _parse_sample(row).audio, partial(_write_tar, version, codec))
    clip_count = sum(version.manifest["clips"].values())
    member_types = _member_types(columns, max_captions, has_tokens=bool(codec))
    return WrittenTars(clip_count, member_types, non_null_columns.are_all_in_first_rows())


def _clip_metadata(clip: Clip, columns: MetadataColumns, max_captions: int) -> dict[str, Any]:
    """Return the content of a clip's .json member. If any clip has several captions, `text` is a list for all."""
    metadata = {"id": clip["id"]}
    if captions := clip["captions"]:
        metadata["text"] = captions if max_captions > 1 else captions[0]
    return metadata | columns.of(clip)


def _member_types(columns: MetadataColumns, max_captions: int, *, has_tokens: bool) -> dict[str, pa.DataType]:
    """Return the Arrow type of each of a clip's members other than its audio, by the member's suffix.

    `max_captions` is the largest number of captions of any clip. It decides whether `text` is a list, a string or
    absent.
    """
    json_fields = {"id": pa.string()}
    if max_captions > 1:
        json_fields["text"] = pa.list_(pa.string())
    elif max_captions == 1:
        json_fields["text"] = pa.string()
    json_fields |= columns.types(per_caption=False)

    member_types = {"json": pa.struct(json_fields)}
    if has_tokens:
        member_types["tokens.npy"] = pa.list_(pa.list_(pa.int32()))
    return member_types


def _max_sample_bytes(seconds: float, rate_hz: int, codec_stage: dict[str, Any], metadata_json: str) -> float:
    """Return an upper bound on the space that a clip takes in a tar. `codec_stage` is empty without a codec."""
    codebook_count = len(codec_stage.get("codebook_sizes", ()))
    token_bytes_per_second: float = _BYTES_PER_TOKEN * codebook_count * codec_stage.get("frame_rate_hz", 0)
    bytes_per_second = _MAX_BYTES_PER_SAMPLE * rate_hz + token_bytes_per_second
    return (seconds + _MARGIN_SECONDS) * bytes_per_second + len(metadata_json.encode()) + TAR_OVERHEAD_BYTES


def _parse_sample(row: list[Any]) -> _TarSample:
    """Rebuild a `_TarSample` from the plain list that it became when it passed through JSON."""
    audio_fields, *other_fields = row
    return _TarSample(ClipAudio(*audio_fields), *other_fields)


def _write_tar(version: Version, codec: str | None, path: Path, rows: Iterator[RowWithAudio]) -> None:
    """Write one tar, with each clip's audio, its metadata and, if `codec` names a stage, its tokens."""
    array_reader = ArrayReader(version)
    with tarfile.open(path, "w") as tar:
        for row, audio_path in rows:
            sample = _parse_sample(row)
            stem = clip_file_stem(sample.audio.id)
            with audio_path.open("rb") as audio_file:
                _add_member(tar, f"{stem}.{sample.audio.format}", audio_file)
            _add_member(tar, f"{stem}.json", io.BytesIO(sample.metadata_json.encode()))
            if codec:
                assert sample.token_location is not None
                tokens = array_reader.at(codec, sample.token_location, "tokens")
                npy_file = io.BytesIO()
                np.save(npy_file, tokens.astype("<i4"))  # little-endian int32
                _add_member(tar, f"{stem}.tokens.npy", npy_file)


def _add_member(tar: tarfile.TarFile, name: str, file: BinaryIO) -> None:
    """Add the whole content of `file` to the tar, with no time or owner, so that the tar is reproducible."""
    member = tarfile.TarInfo(name)
    member.size = file.seek(0, io.SEEK_END)  # `seek` returns the new position, which is the file's size.
    file.seek(0)
    tar.addfile(member, file)
