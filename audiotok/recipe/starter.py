"""Make sense of a table or folder that has no recipe yet, and write it one."""

import json
import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from audiotok.errors import AudiotokError, UnknownLayout, explain
from audiotok.ingest.reader import Reader
from audiotok.ingest.sources import open_reader
from audiotok.io import files
from audiotok.io.walking import Walk
from audiotok.settings.pairs import PairTable
from audiotok.settings.sources import Source

_USUAL_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "validated.tsv", "videos2caption.json")

_RECIPE = """\
# Relative paths start at this file's folder. Try it with: audiotok run {name} --limit 20
store: store                   # results and versions are kept here
{section}:
{origin}
# splits: {{train: 0.95, val: 0.05}}
# filters: {{min_seconds: 0.5, max_seconds: 30}}
stages:                        # a stage that is not listed does not run
  codec: {{model: kyutai/mimi, codebooks: 8}}   # or {{model: dmel}}, which needs no download
  # mel: {{}}
  # clap: {{model: laion/clap-htsat-unfused}}
exports:
  - {{format: {format}, to: out/{format}}}
  # - {{format: report, to: out/report.html}}
"""
_TABLE_HINTS = """
    # audio: clips             # where its audio paths start; default: the table's folder
    # columns: {audio: path}   # only for a layout that is not recognised"""


def _origin_of(uri: str) -> dict[str, str]:
    if files.kind(uri) != "directory":
        return {"table": uri}
    names = files.names(uri)
    if table := next((name for name in _USUAL_TABLES if name in names), None):
        return {"table": f"{uri}/{table}"}
    is_dataset = {"state.json", "dataset_dict.json"} & set(names) or any(it.endswith(".parquet") for it in Walk(uri))
    return {"dataset" if is_dataset else "audio": uri}


def open_guessed(location: str, encoding: str) -> tuple[dict[str, Any], Reader]:
    """Give the keys that a recipe would need for it, and its reader: of votes if it can be, or else of clips."""
    keys = _origin_of(files.absolute(location)) | ({} if encoding == "utf-8" else {"encoding": encoding})
    try:
        source = Source.model_validate(keys)
    except ValidationError as error:
        raise AudiotokError(explain(error)) from None
    if source.table:
        try:
            return keys, open_reader("votes", PairTable.model_validate(keys))
        except UnknownLayout:
            pass
    return keys, open_reader("clips", source)


def peek_rows(reader: Reader) -> Iterator[dict[str, Any]]:
    for number, group in groupby(reader.records(), lambda record: record.row):
        first, *other = sorted(group, key=lambda record: not record.won)
        row = {"row": number, "audio": first.audio, "captions": first.captions}
        optional = {
            "won": first.won,
            "against": other[0].audio if other else None,
            "start_s": first.start_s,
            "end_s": first.end_s,
            "speaker": first.speaker,
            "group": first.group_name,
            "split": first.split,
            "columns": json.loads(first.extras) or None,
            "reason": first.reason,
            "detail": first.detail,
        }
        yield row | {key: value for key, value in optional.items() if value is not None}


def write_recipe(location: str, path: Path, encoding: str) -> None:
    if path.exists():
        raise AudiotokError(f"{path} already exists. Name another file with --to.")
    keys, reader = open_guessed(location, encoding)
    folder = path.absolute().parent
    lines = []
    for key, value in keys.items():
        near = key != "encoding" and Path(value).is_relative_to(folder)
        lines.append(f"{key}: {json.dumps(os.path.relpath(value, folder) if near else value, ensure_ascii=False)}")
    is_votes = reader.name == "votes"
    text = _RECIPE.format(
        name=json.dumps(path.name, ensure_ascii=False)[1:-1],
        section="pairs" if is_votes else "sources",
        origin="  - " + "\n    ".join(lines) + (_TABLE_HINTS if "table" in keys else ""),
        format="dpo" if is_votes else "parquet",
    )
    with files.writing(str(path.absolute())) as file:
        file.write(text.encode())
