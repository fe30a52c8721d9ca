"""Write an export's numbered files, such as tars, when each row includes its clip's audio.

A *part* is one such file. The clips of one recording may be spread over many parts, so parts are written in batches.
All the clips of a batch first go to temporary files. That way a recording is decoded only once for each batch.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from audiotok.io.thread_pool import bounded_thread_pool
from audiotok.outputs.exports.audio.write_clips import ClipAudio, split_into_jobs, write_clip_files
from audiotok.outputs.exports.numbered_parts import ChangedPart
from audiotok.outputs.exports.output_folder import OutputFolder

# A batch of parts ends when it has this many clips. That bounds memory, since their descriptions are sorted together.
CLIPS_PER_BATCH = 100_000

RowWithAudio = tuple[Any, Path]  # a row, and a temporary file with its clip's encoded audio
AudioPartWriter = Callable[[Path, Iterator[RowWithAudio]], None]  # writes the rows of one part to a path


def write_parts_with_audio(
    folder: OutputFolder, parts: Iterable[ChangedPart], audio_of: Callable[[Any], ClipAudio], write: AudioPartWriter
) -> None:
    """Encode the audio of these parts' rows, and call `write` for each part. `audio_of` describes a row's audio."""
    for batch in _group_into_batches(parts):
        with folder.scratch() as scratch:
            clip_folders = [Path(scratch, str(index)) for index in range(len(batch))]
            clips_and_paths = []
            for part, clip_folder in zip(batch, clip_folders, strict=True):
                clip_folder.mkdir()
                clips_and_paths += [(audio_of(row), clip_folder / str(index)) for index, row in enumerate(part.rows())]
            with bounded_thread_pool() as submit:
                for job in split_into_jobs(clips_and_paths):
                    submit(write_clip_files, job)
            with bounded_thread_pool() as submit:
                for part, clip_folder in zip(batch, clip_folders, strict=True):
                    submit(write, part.path, _rows_with_audio(part, clip_folder))


def _group_into_batches(parts: Iterable[ChangedPart]) -> Iterator[list[ChangedPart]]:
    batch: list[ChangedPart] = []
    clip_count = 0
    for part in parts:
        batch.append(part)
        clip_count += part.row_count
        if clip_count >= CLIPS_PER_BATCH:
            yield batch
            batch = []
            clip_count = 0
    if batch:
        yield batch


def _rows_with_audio(part: ChangedPart, clip_folder: Path) -> Iterator[RowWithAudio]:
    """Yield a part's rows with their audio files. Each file is deleted after use, so no audio is on disk twice."""
    with part.spool:
        for index, row in enumerate(part.rows()):
            audio_path = clip_folder / str(index)
            yield row, audio_path
            audio_path.unlink()
