"""Read the language that each row of the user's table names, for the stages that ask for it."""

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.database import select_in_memory

# NeMo's manifests have `lang`, and Common Voice has `locale`.
_COLUMNS = ("language", "lang", "locale")
_SPELLINGS = [spell(name) for name in _COLUMNS for spell in (str.lower, str.title, str.upper)]
_NO_LANGUAGE = ("", "-", "?", "auto", "mixed", "mul", "n/a", "nan", "none", "null", "und", "unk", "unknown")
# This gives the first of those columns that names a language, '' if none does, and null if `extras` is null.
_LANGUAGE_SQL = f"""
    if(extras IS NULL, NULL, coalesce(
        list_filter(
            list_transform(
                json_extract_string(extras, {[f"$.{name}" for name in _SPELLINGS]}), lambda value: lower(trim(value))
            ),
            lambda value: value NOT IN {_NO_LANGUAGE}
        )[1],
        ''
    ))"""


def row_languages(records: pa.Table) -> pa.ChunkedArray:
    """Return each record's language as its row spells it but in lower case, or null if the row names none.

    The column `extras` holds the row's other columns as JSON. If they are long, only the first clip of a recording has
    them, and its later clips have null.
    """
    [languages] = select_in_memory(_LANGUAGE_SQL, records.select(["extras"])).columns
    languages = pc.fill_null_forward(languages.cast(pa.string()))
    return pc.if_else(pc.equal(languages, ""), None, languages)
