"""The formats that trainers read."""

from typing import Any

from pydantic import ValidationInfo

from audiotok.exports.audio.export import Audio
from audiotok.exports.base import Export
from audiotok.exports.dpo import Dpo
from audiotok.exports.jsonl import Jsonl
from audiotok.exports.lm.export import Lm
from audiotok.exports.npy import Npy
from audiotok.exports.parquet import Parquet
from audiotok.exports.report import Report

EXPORTS: dict[str, type[Export]] = {
    "audio": Audio,
    "dpo": Dpo,
    "lm": Lm,
    "npy": Npy,
    "jsonl": Jsonl,
    "parquet": Parquet,
    "report": Report,
}


def export_type(given: Any) -> type[Export]:
    name = given.get("format") if isinstance(given, dict) else None
    if str(name) not in EXPORTS:
        raise ValueError(f"`format` should be one of {', '.join(EXPORTS)}, not {name!r}")
    return EXPORTS[str(name)]


def parse_export(given: Any, info: ValidationInfo) -> Export:
    return export_type(given).model_validate(given, context=info.context)
