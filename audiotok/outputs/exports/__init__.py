"""The exports, which write a published version of a dataset in the formats that trainers read.

`EXPORTS` maps each `format` that a recipe can name to its class. A plug-in adds its own class to this dict.
"""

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


def export_type(options: Any) -> type[Export]:
    """Return the class for `options["format"]`. `options` is one item of a recipe's `exports` list."""
    format_name = options.get("format") if isinstance(options, dict) else None
    if str(format_name) not in EXPORTS:
        raise ValueError(f"`format` should be one of {', '.join(EXPORTS)}, not {format_name!r}")
    return EXPORTS[str(format_name)]


def parse_export(options: Any, info: ValidationInfo) -> Export:
    """Validate one item of a recipe's `exports` list, and return the export that it describes."""
    return export_type(options).model_validate(options, context=info.context)
