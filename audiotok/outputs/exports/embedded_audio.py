"""Put the clips' sound into a Parquet file, as the `Audio` feature of Hugging Face `datasets`.

A cell of that feature holds the `bytes` of an audio file and a `path`, which is only a name for it.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from audiotok.errors import AudiotokError
from audiotok.io.scratch import scratch_folder
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.write_clips import ClipAudio, clip_file_stem, write_clip_files

AUDIO_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# `datasets` reads this from the file's schema, and infers the type of every other column.
SCHEMA_METADATA = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}
MAX_FILE_AUDIO_BYTES = 500e6  # counted as 16-bit samples, before compression

_MAX_CELL_BYTES = 1 << 30  # A row group's cells must together stay under Parquet's limit of 2 GiB.


def with_encoded_audio(clips: Sequence[Clip]) -> Iterator[Clip]:
    """Yield the clips, each with an audio cell in place of the fields of a `ClipAudio` that it has under `audio`."""
    descriptions = [ClipAudio(*clip["audio"]) for clip in clips]
    with scratch_folder() as scratch:
        # The audio goes to temporary files first, because clips are decoded in another order than the rows'.
        paths = [Path(scratch, str(index)) for index in range(len(clips))]
        write_clip_files(list(zip(descriptions, paths, strict=True)))
        for clip, description, path in zip(clips, descriptions, paths, strict=True):
            if path.stat().st_size > _MAX_CELL_BYTES:
                raise AudiotokError(f"{description.id} is over the 1 GiB that `embed_audio` takes. Cut it into clips.")
            name = f"{clip_file_stem(clip['id'])}.{description.format}"
            yield clip | {"audio": {"bytes": path.read_bytes(), "path": name}}
