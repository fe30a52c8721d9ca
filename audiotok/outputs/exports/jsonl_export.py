"""Codec tokens for text-to-speech: one line for each clip and caption."""

import gzip
import json
from collections.abc import Iterator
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

LineSpec = tuple[str, str | None, str, str, int]  # caption, speaker, source, and the shard and row of its tokens

# A codebook becomes Python's numbers only as its turn comes, since all of a long clip's would take gigabytes.
_encode = json.JSONEncoder(ensure_ascii=False, default=np.ndarray.tolist).encode


class JsonlExport(TokenExport):
    prefix: Name | None = None
    lines_per_file: PositiveInt = 50_000
    gzip_level: int = Field(6, ge=0, le=9)

    def sample_files(self) -> tuple[str, ...]:
        return ("train/clips-worker00-00000.jsonl.gz",)

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        return None if summary["lines"] else "it has a line for each caption, and no clip has one"

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        constants, stage = version.manifest["constants"], self.codec_among(version.stages)
        at = f"{stage}_at"

        def write_part(path: Path, lines: Iterator[LineSpec]) -> None:
            reader = RowReader()
            with path.open("wb") as raw, gzip.GzipFile("", "wb", self.gzip_level, raw, mtime=0) as file:
                for caption, speaker, source, shard, row in lines:
                    tokens = reader.array(*version.place(stage, {"shard": shard, "row": row}), "tokens")
                    line: dict[str, Any] = {"text": caption}
                    line |= {f"nano_layer_{layer}": codes for layer, codes in enumerate(tokens.T, 1)}
                    line |= {"encoded_len": len(tokens)} | ({"speaker": speaker} if speaker else {})
                    line |= {key: value for key, value in constants[source].items() if key not in line}
                    file.write(_encode(line).encode() + b"\n")

        lines = (
            (
                f"{safe_file_name(clip['split'])}/{safe_file_name(self.prefix or clip['source'])}-worker00",
                (caption, clip["speaker"], clip["source"], clip[at]["shard"], clip[at]["row"]),
            )
            for clip in version.rows("clips", ["source", "split", "captions", "speaker", at])
            for caption in clip["captions"]
        )
        settings = self.gzip_level, version.stages[stage]["folder"], {k: v for k, v in constants.items() if v}
        return {
            "summary": {"lines": write_parts(folder, lines, self.lines_per_file, ".jsonl.gz", settings, write_part)}
        }
