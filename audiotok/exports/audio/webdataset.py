"""The `webdataset` layout."""

import io
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from audiotok.dataset.reader import Clip
from audiotok.exports.audio.metadata import OtherColumns
from audiotok.exports.audio.rendering import Sound, key_of, write_sounds
from audiotok.exports.folder import Folder, file_name
from audiotok.exports.parts import write_parts
from audiotok.ingest.records import to_json
from audiotok.io.scratch import scratch_folder
from audiotok.store.arrays import Arrays
from audiotok.store.versions import Version

FRAMING_BYTES = 4096  # of a clip's members: their headers, and their padding to whole blocks


def write_tars(
    version: Version, folder: Folder, sound_of: Callable[[Clip], Sound], codec: str | None, most_bytes: float
) -> int:
    """Gives the count of clips. A tar is closed by the most that its clips could take, which is known beforehand."""
    others, stage = OtherColumns(version), version.stages[codec] if codec else {}
    token_bytes = 4 * len(stage.get("codebook_sizes", ())) * stage.get("frame_rate_hz", 0)  # a second

    def rows() -> Iterator[tuple[str, Any]]:
        for clip in version.rows("clips"):
            sound, captions = sound_of(clip), clip["captions"]
            text = {"text": captions[0] if len(captions) == 1 else captions} if captions else {}
            about = to_json({"id": clip["id"], **text, **others.of(clip)})
            size = (clip["seconds"] + 0.5) * (2.01 * sound.rate_hz + token_bytes) + len(about.encode()) + FRAMING_BYTES
            yield file_name(clip["split"]), (sound, about, codec and clip[f"{codec}_at"], size)

    def write_tar(path: Path, rows: Iterator[Any]) -> None:
        clips, stored = [(Sound(*sound), about, at) for sound, about, at, _ in rows], Arrays(version)
        with scratch_folder() as scratch, tarfile.open(path, "w") as tar:
            write_sounds([(sound, Path(scratch, str(nth))) for nth, (sound, _, _) in enumerate(clips)])
            for nth, (sound, about, at) in enumerate(clips):
                with Path(scratch, str(nth)).open("rb") as file:
                    _add(tar, f"{key_of(sound.id)}.{sound.format}", file)
                _add(tar, f"{key_of(sound.id)}.json", io.BytesIO(about.encode()))
                if codec:
                    np.save(tokens := io.BytesIO(), stored.at(codec, at, "tokens").astype("<i4"))
                    _add(tar, f"{key_of(sound.id)}.tokens.npy", tokens)

    room = most_bytes - tarfile.RECORDSIZE - 2 * tarfile.BLOCKSIZE
    return write_parts(folder, rows(), room, ".tar", stage.get("folder"), write_tar, lambda row: row[-1], digits=6)


def _add(tar: tarfile.TarFile, name: str, file: BinaryIO) -> None:
    member = tarfile.TarInfo(name)
    member.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    tar.addfile(member, file)
