"""The formats that trainers read."""

from typing import Any

from pydantic import ValidationInfo

from audiotok.outputs.exports.audio.audio_export import AudioExport
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.dpo_export import DpoExport
from audiotok.outputs.exports.jsonl_export import JsonlExport
from audiotok.outputs.exports.lm.lm_export import LmExport
from audiotok.outputs.exports.npy_export import NpyExport
from audiotok.outputs.exports.parquet_export import ParquetExport
from audiotok.outputs.exports.report_export import ReportExport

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
