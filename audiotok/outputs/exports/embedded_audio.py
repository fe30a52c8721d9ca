"""Put the clips' sound into a Parquet file, as the `Audio` feature of Hugging Face `datasets`.

A cell of that feature holds the `bytes` of an audio file and a `path`, which is only a name for it.
"""

import json
from pathlib import Path

import pyarrow as pa

from audiotok.errors import AudiotokError
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.write_clips import ClipAudio, clip_file_stem

AUDIO_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# `datasets` reads this from the file's schema, and infers the type of every other column.
SCHEMA_METADATA = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}
MAX_FILE_AUDIO_BYTES = 500e6  # in one Parquet file, counted as 16-bit samples, before compression

_MAX_CELL_BYTES = 1 << 30  # A row group's cells must together stay under Parquet's limit of 2 GiB.


def describe_row_audio(clip: Clip) -> ClipAudio:
    """Rebuild the `ClipAudio` in a row's `audio`, which became a plain list when the row passed through JSON."""
    return ClipAudio(*clip["audio"])


def with_audio_cell(clip: Clip, audio_path: Path) -> Clip:
    """Return the clip with a cell that holds this audio file, in place of the description under `audio`."""
    description = describe_row_audio(clip)
    if audio_path.stat().st_size > _MAX_CELL_BYTES:
        raise AudiotokError(f"{description.id} is over the 1 GiB that `embed_audio` takes. Cut it into clips.")
    name = f"{clip_file_stem(clip['id'])}.{description.format}"
    return clip | {"audio": {"bytes": audio_path.read_bytes(), "path": name}}
