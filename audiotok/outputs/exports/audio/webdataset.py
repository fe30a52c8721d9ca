"""The `webdataset` layout."""

import io
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from audiotok.ingest.record import to_json
from audiotok.io.scratch import scratch_folder
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.metadata_columns import MetadataColumns
from audiotok.outputs.exports.audio.write_clips import ClipAudio, clip_file_stem, write_clip_files
from audiotok.outputs.exports.numbered_parts import write_parts
from audiotok.outputs.exports.output_folder import OutputFolder, safe_file_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

TAR_OVERHEAD_BYTES = 4096  # of a clip's members: their headers, and their padding to whole blocks


class WrittenTars(NamedTuple):
    clips: int
    members: dict[str, pa.DataType]  # the types of a clip's files other than its audio, by their suffixes
    types_are_guessed: bool  # by a reader that looks at a split's first rows alone


class _FilledColumns:
    """Finds whether each column that has a value anywhere has one in the first row of every split."""

    def __init__(self) -> None:
        self._anywhere: set[str] = set()
        self._in_first_row: dict[str, set[str]] = {}

    def add(self, split: str, cells: dict[str, Any]) -> None:
        filled = {name for name, cell in cells.items() if cell not in (None, [], [None])}
        self._anywhere |= filled
        self._in_first_row.setdefault(split, filled)

    def are_all_in_first_rows(self) -> bool:
        return all(filled == self._anywhere for filled in self._in_first_row.values())


def write_tars(
    version: Version,
    folder: OutputFolder,
    sound_of: Callable[[Clip], ClipAudio],
    codec: str | None,
    most_bytes: float,
) -> WrittenTars:
    """A tar is closed by the most that its clips could take, which is known beforehand."""
    others, stage = MetadataColumns(version), version.stages[codec] if codec else {}
    token_bytes = 4 * len(stage.get("codebook_sizes", ())) * stage.get("frame_rate_hz", 0)  # a second
    most_captions = max((len(clip["captions"]) for clip in version.rows("clips", ["captions"])), default=0)
    filled = _FilledColumns()

    def rows() -> Iterator[tuple[str, Any]]:
        for clip in version.rows("clips"):
            sound, captions = sound_of(clip), clip["captions"]
            text = {"text": captions if most_captions > 1 else captions[0]} if captions else {}
            cells = {"id": clip["id"], **text, **others.of(clip)}
            filled.add(clip["split"], cells)
            about = to_json(cells)
            size = (
                (clip["seconds"] + 0.5) * (2.01 * sound.rate_hz + token_bytes)
                + len(about.encode())
                + TAR_OVERHEAD_BYTES
            )
            yield safe_file_name(clip["split"]), (sound, about, codec and clip[f"{codec}_at"], size)

    def write_tar(path: Path, rows: Iterator[Any]) -> None:
        clips, stored = [(ClipAudio(*sound), about, at) for sound, about, at, _ in rows], ArrayReader(version)
        with scratch_folder() as scratch, tarfile.open(path, "w") as tar:
            write_clip_files([(sound, Path(scratch, str(nth))) for nth, (sound, _, _) in enumerate(clips)])
            for nth, (sound, about, at) in enumerate(clips):
                with Path(scratch, str(nth)).open("rb") as file:
                    _add(tar, f"{clip_file_stem(sound.id)}.{sound.format}", file)
                _add(tar, f"{clip_file_stem(sound.id)}.json", io.BytesIO(about.encode()))
                if codec:
                    np.save(tokens := io.BytesIO(), stored.at(codec, at, "tokens").astype("<i4"))
                    _add(tar, f"{clip_file_stem(sound.id)}.tokens.npy", tokens)

    room = most_bytes - tarfile.RECORDSIZE - 2 * tarfile.BLOCKSIZE
    clips = write_parts(folder, rows(), room, ".tar", stage.get("folder"), write_tar, lambda row: row[-1], digits=6)

    text_type = {"text": pa.list_(pa.string()) if most_captions > 1 else pa.string()} if most_captions else {}
    members = {"json": pa.struct({"id": pa.string(), **text_type, **others.types(per_caption=False)})}
    members |= {"tokens.npy": pa.list_(pa.list_(pa.int32()))} if codec else {}
    return WrittenTars(clips, members, filled.are_all_in_first_rows())


def _add(tar: tarfile.TarFile, name: str, file: BinaryIO) -> None:
    member = tarfile.TarInfo(name)
    member.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    tar.addfile(member, file)
