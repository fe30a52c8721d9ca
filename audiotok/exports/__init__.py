"""The formats that trainers read."""

from typing import Any

from pydantic import ValidationInfo

from audiotok.exports.audio.export import AudioExport
from audiotok.exports.base import Export
from audiotok.exports.dpo import DpoExport
from audiotok.exports.jsonl import JsonlExport
from audiotok.exports.lm.export import LmExport
from audiotok.exports.npy import NpyExport
from audiotok.exports.parquet import ParquetExport
from audiotok.exports.report import ReportExport

EXPORTS: dict[str, type[Export]] = {
    "audio": AudioExport,
    "dpo": DpoExport,
    "lm": LmExport,
    "npy": NpyExport,
    "jsonl": JsonlExport,
    "parquet": ParquetExport,
    "report": ReportExport,
}


def export_type(given: Any) -> type[Export]:
    name = given.get("format") if isinstance(given, dict) else None
    if str(name) not in EXPORTS:
        raise ValueError(f"`format` should be one of {', '.join(EXPORTS)}, not {name!r}")
    return EXPORTS[str(name)]


def parse_export(given: Any, info: ValidationInfo) -> Export:
    return export_type(given).model_validate(given, context=info.context)
