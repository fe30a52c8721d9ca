"""The columns that the `folder` and `webdataset` layouts give beside a clip's audio and text."""

import re
from typing import Any

import pyarrow as pa

from audiotok.ingest.cells import TEXT_NAMES
from audiotok.ingest.clip_layout import SPEAKER_NAMES, is_recognized_column
from audiotok.io.user_values import normalize_name
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.extra_columns import ExtraColumns
from audiotok.store.versions import Version

_OWN_TYPES = {"speaker": pa.string(), "seconds": pa.float64()}
# A reader of the export prefers our `text` and `speaker` to these.
_OUTRANKED = (*TEXT_NAMES[TEXT_NAMES.index("text") + 1 :], *SPEAKER_NAMES[1:])
_AUDIO_TO_DATASETS = re.compile(r"(^|_)file_name(s?)$")


class MetadataColumns:
    """A column is renamed where a reader of the export would take it for the audio, the text or a span."""

    def __init__(self, version: Version) -> None:
        self._values = [column for column in version.columns if not column.is_array]
        taken = {"id", *_OWN_TYPES, *(column.name for column in self._values)}
        self._extras = ExtraColumns(version, lambda name: name in taken or is_recognized_column(name))

        self._names: dict[str, str] = {}
        taken |= self._extras.types.keys()
        for name in (*self._extras.types, *(column.name for column in self._values)):
            is_misread = is_recognized_column(name) and normalize_name(name) not in _OUTRANKED
            new = _AUDIO_TO_DATASETS.sub(r"\1filename\2", f"stage_{name}" if is_misread else name)
            while new != name and new in taken:
                new += "_"
            self._names[name] = new
            taken.add(new)

    def types(self, *, per_caption: bool) -> dict[str, pa.DataType]:
        """Return each column's type, where a row is one caption or where it is a whole clip."""
        of_stages = {
            column.name: pa.type_for_alias(column.type) if per_caption else column.arrow_type for column in self._values
        }
        return _OWN_TYPES | {self._names[name]: kind for name, kind in (self._extras.types | of_stages).items()}

    def of(self, clip: Clip, caption: int | None = None) -> dict[str, Any]:
        """Return the cells for one of a clip's captions, or for all."""
        cells = self._extras.of(clip) | {column.name: clip[column.name] for column in self._values}
        for column in self._values:
            if column.per_caption and caption is not None:
                cells[column.name] = (cells[column.name] or [None])[caption]
        return {name: clip[name] for name in _OWN_TYPES} | {self._names[name]: cell for name, cell in cells.items()}
