"""The `jsonl` export, which writes codec tokens for text-to-speech training as gzipped JSON lines.

Each caption of each clip gets one line. A clip's source is the table or folder that it came from, and the recipe may
give a source constants, which are added to each of its lines. The store keeps tokens in Parquet files called shards.

A version is one immutable snapshot of a dataset, and its manifest is the JSON file that describes it. The store is the
folder that keeps a dataset's versions and arrays. A stage is a computation that runs on every clip, such as a codec.
"""

import gzip
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from audiotok.outputs.exports.numbered_parts import write_parts
from audiotok.outputs.exports.output_folder import OutputFolder, safe_file_name
from audiotok.outputs.exports.token_export import TokenExport
from audiotok.recipe import Name
from audiotok.store.shards import RowReader
from audiotok.store.versions import Version

# All that is needed to write a line: the caption, the speaker, the source, and the shard and row that hold the tokens.
LineSpec = tuple[str, str | None, str, str, int]

# The encoder converts one codebook at a time to Python ints. Converting all of a long clip's could take gigabytes.
_encode_json = json.JSONEncoder(ensure_ascii=False, default=np.ndarray.tolist).encode


class JsonlExport(TokenExport):
    """The export of captions and codec tokens to files named SPLIT/PREFIX-worker00-NUMBER.jsonl.gz."""

    prefix: Name | None = None  # by default, the name of each clip's source
    lines_per_file: PositiveInt = 50_000
    gzip_level: int = Field(6, ge=0, le=9)

    def sample_files(self) -> tuple[str, ...]:
        return ("train/clips-worker00-00000.jsonl.gz",)

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        """Return the reason why the export is empty, or None if the `summary` from `write` counts any lines."""
        return None if summary["lines"] else "it has a line for each caption, and no clip has one"

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the files whose lines have changed since the previous export. Return {"summary": {"lines": count}}."""
        codec = self.codec_among(version.stages)
        constants_by_source = {source: values for source, values in version.manifest["constants"].items() if values}
        # A file is written again if its lines or these settings change. The codec's `folder` in the store changes
        # whenever its model or its options do.
        settings = (self.gzip_level, version.stages[codec]["folder"], constants_by_source)

        line_specs = self._line_specs(version, codec)
        write_file = partial(self._write_file, version, codec)
        line_count = write_parts(folder, line_specs, self.lines_per_file, ".jsonl.gz", settings, write_file)
        return {"summary": {"lines": line_count}}

    def _line_specs(self, version: Version, codec: str) -> Iterator[tuple[str, LineSpec]]:
        """Yield a tuple for each caption: the start of its file's name, and what is needed to write its line."""
        location_column = f"{codec}_at"
        for clip in version.rows("clips", ["source", "split", "captions", "speaker", location_column]):
            location = clip[location_column]
            for caption in clip["captions"]:
                file_name_prefix = (
                    f"{safe_file_name(clip['split'])}/{safe_file_name(self.prefix or clip['source'])}-worker00"
                )
                yield file_name_prefix, (caption, clip["speaker"], clip["source"], location["shard"], location["row"])

    def _write_file(self, version: Version, codec: str, path: Path, line_specs: Iterator[LineSpec]) -> None:
        """Write one gzipped file, reading each line's tokens from the store.

        A line has `text`, one list of codes for each codebook (`nano_layer_1` and so on), the number of frames as
        `encoded_len`, the `speaker` if there is one, and the source's constants.
        """
        constants_by_source = version.manifest["constants"]
        reader = RowReader()
        # The gzip header gets no file name and no time, so that the same lines always give the same bytes.
        with path.open("wb") as raw_file, gzip.GzipFile("", "wb", self.gzip_level, raw_file, mtime=0) as file:
            for caption, speaker, source, shard, row in line_specs:
                shard_uri, shard_row = version.place(codec, {"shard": shard, "row": row})
                tokens = reader.array(shard_uri, shard_row, "tokens")  # [frames, codebooks]

                line: dict[str, Any] = {"text": caption}
                for layer, codes in enumerate(tokens.T, start=1):
                    line[f"nano_layer_{layer}"] = codes
                line["encoded_len"] = len(tokens)
                if speaker:
                    line["speaker"] = speaker
                for key, value in constants_by_source[source].items():
                    line.setdefault(key, value)
                file.write(_encode_json(line).encode() + b"\n")
