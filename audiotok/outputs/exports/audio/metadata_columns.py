"""The columns that the audio export's `folder` and `webdataset` layouts write beside a clip's id, audio and text.

They are the clip's speaker and length, the extra columns of the user's own table, and each result of the recipe's
stages that is not an array, such as a quality score.

A stage is a computation that runs on every clip, such as a codec. A version is one immutable snapshot of a dataset.
audiotok recognizes some column names, such as `text` or `start`, when it reads a table. An export may be read back as a
table, so its other columns must avoid those names.
"""

import re
from typing import Any

import pyarrow as pa

from audiotok.io.user_values import normalize_name
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.extra_columns import ExtraColumns
from audiotok.recipe.column_names import SPEAKER_NAMES, TEXT_NAMES, is_recognized_column
from audiotok.store.versions import Version

_CLIP_FIELD_TYPES = {"speaker": pa.string(), "seconds": pa.float64()}

# TEXT_NAMES and SPEAKER_NAMES are in order of preference, and these are the names after `text` and `speaker`. When
# audiotok reads the export as a source, it prefers those two columns, so a column with one of these names does no harm.
_LOWER_PRIORITY_NAMES = (
    *TEXT_NAMES[TEXT_NAMES.index("text") + 1 :],
    *SPEAKER_NAMES[SPEAKER_NAMES.index("speaker") + 1 :],
)
# Hugging Face `datasets` treats a column whose name ends like this as paths of more audio.
_HF_AUDIO_COLUMN = re.compile(r"(^|_)file_name(s?)$")


class MetadataColumns:
    """The names, types and values of these columns for one version.

    A column is renamed if a reader of the export would mistake it for the audio, the text or a time span.
    """

    def __init__(self, version: Version) -> None:
        """Find the columns, and choose each one's exported name. A new name gets underscores until it is unique."""
        self._stage_columns = [column for column in version.columns if not column.is_array]
        stage_column_names = [column.name for column in self._stage_columns]
        used_names = {"id", *_CLIP_FIELD_TYPES, *stage_column_names}
        self._extras = ExtraColumns(version, is_taken=lambda name: name in used_names or is_recognized_column(name))
        used_names |= self._extras.types.keys()

        self._exported_name_by_original: dict[str, str] = {}
        for name in (*self._extras.types, *stage_column_names):
            exported_name = _unambiguous_name(name)
            if exported_name != name:
                while exported_name in used_names:
                    exported_name += "_"
            self._exported_name_by_original[name] = exported_name
            used_names.add(exported_name)

    def types(self, *, per_caption: bool) -> dict[str, pa.DataType]:
        """Return each column's Arrow type, by its exported name.

        `per_caption` is True if a row is one caption, and False if a row is a whole clip. In a whole clip's row, a
        column with a value for each caption is a list.
        """
        type_by_original_name = dict(self._extras.types)
        for column in self._stage_columns:
            type_by_original_name[column.name] = pa.type_for_alias(column.type) if per_caption else column.arrow_type
        type_by_exported_name = {
            self._exported_name_by_original[name]: column_type for name, column_type in type_by_original_name.items()
        }
        return _CLIP_FIELD_TYPES | type_by_exported_name

    def of(self, clip: Clip, caption: int | None = None) -> dict[str, Any]:
        """Return a clip's value in each column, by its exported name.

        A column with a value for each caption gives the one at the index `caption`, or the whole list if that is None.
        """
        value_by_original_name = self._extras.of(clip)
        for column in self._stage_columns:
            value = clip[column.name]
            if column.per_caption and caption is not None:
                value = value[caption] if value else None
            value_by_original_name[column.name] = value

        row = {name: clip[name] for name in _CLIP_FIELD_TYPES}
        for name, value in value_by_original_name.items():
            row[self._exported_name_by_original[name]] = value
        return row


def _unambiguous_name(name: str) -> str:
    """Return a name for a column that neither audiotok nor `datasets` would read as having a special meaning.

    For example, "start" becomes "stage_start", and "mic_file_name" becomes "mic_filename". Only a stage's column can
    need the prefix, because `ExtraColumns` has already renamed those of the user's table.
    """
    if is_recognized_column(name) and normalize_name(name) not in _LOWER_PRIORITY_NAMES:
        name = f"stage_{name}"
    return _HF_AUDIO_COLUMN.sub(r"\1filename\2", name)
