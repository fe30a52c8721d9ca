"""Compare two published versions: their clips, their preference pairs and their settings.

A clip or pair is "added", "removed", "changed" in its content, or "moved" to another split. A clip's `content` is the
digest of its audio, and its `extras` are the other columns of the user's table, as one JSON object.

A version is one published state of a dataset, and its manifest is the JSON file that describes it. A preference pair
has a `chosen` clip and a `rejected` clip. In this file, `side` is "old" or "new", and says which version is meant.
"""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.database import Database, open_database, select_in_memory
from audiotok.io.parquet_batches import read_batches, row_group_digests
from audiotok.store.edit_changes import compare_edits
from audiotok.store.versions import Version

CHANGE_KINDS = ("added", "removed", "changed", "moved")

# The aspects of a row that can change. Each has a label and a SQL expression, in which `{side}` is `old` or `new`.
_CLIP_ASPECTS = {
    "audio": "{side}.content",
    "captions": "{side}.captions",
    "speaker": "{side}.speaker",
    # `split` is left out, because a change of split is a move. Parsing JSON is slow, so equal text is not parsed.
    "columns": """
        CASE WHEN old.extras <> new.extras THEN json_merge_patch({side}.extras, json_object('split', NULL)) END""",
}
_PAIR_ASPECTS = {"winner": "{side}.winner"}

_CLIP_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "split": pa.string(),
        "content": pa.string(),
        "speaker": pa.string(),
        "extras": pa.string(),
        "captions": pa.list_(pa.string()),
    }
)
_PAIR_COLUMNS = [
    "split",
    "chosen.content",
    "chosen.prompt",
    "chosen.name",
    "rejected.content",
    "rejected.prompt",
    "rejected.name",
]
# For each kind of change, a query that gives the name of each such row and a detail to show beside it.
_CHANGE_QUERIES = {
    "added": "SELECT name, new_split FROM differing WHERE old_split IS NULL",
    "removed": "SELECT name, old_split FROM differing WHERE new_split IS NULL",
    "changed": """
        SELECT name, aspects FROM differing WHERE old_split IS NOT NULL AND new_split IS NOT NULL AND aspects <> ''""",
    "moved": "SELECT name, old_split || ' to ' || new_split FROM differing WHERE old_split <> new_split",
}
_MAX_EXTRAS_BYTES = 1000  # longer `extras` are compared by their digest
_MANIFEST_EXAMPLES = 2


def diff_versions(old: Version, new: Version, examples: int = 10) -> dict[str, Any]:
    """Return the differences between two versions, with up to `examples` examples of each kind of change.

    Clips are matched by id. Pairs are matched by their prompt and the audio of their two clips, whichever clip won.

    In the result, "from" and "to" are the version numbers. "clips" and "pairs" are dicts from `_compare_tables`, and
    "settings" is the list from `changed_settings`. If any edit differs, "edits" is the dict from `compare_edits`.
    """
    with open_database() as db:
        identical_groups = _identical_row_groups(old.table("clips"), new.table("clips"))
        for side, version in (("old", old), ("new", new)):
            _load_clips(db, version, side, skip_groups=identical_groups)
            _load_pairs(db, version, side)
        edits = compare_edits(db, old, new, examples)
        return {
            "from": old.number,
            "to": new.number,
            "clips": _compare_tables(db, "clips", _CLIP_ASPECTS, examples),
            "pairs": _compare_tables(db, "pairs", _PAIR_ASPECTS, examples),
            "settings": changed_settings(old, new),
        } | ({"edits": edits} if edits else {})


def changes_since(previous: Version | None, new: Version) -> dict[str, Any] | None:
    """Return the short diff that a new version's manifest records, or None if there is nothing to compare with.

    A damaged previous version also gives None, because it must not stop an intact version from being published.
    """
    if previous is None or not previous.is_readable("clips", "pairs"):
        return None
    return diff_versions(previous, new, _MANIFEST_EXAMPLES)


def changed_settings(old: Version, new: Version) -> list[dict[str, Any]]:
    """Return each setting that differs between two versions, as a dict with the keys `key`, `from` and `to`."""
    old_settings = _flat_settings(old)
    new_settings = _flat_settings(new)
    changed_keys = [key for key in old_settings | new_settings if old_settings.get(key) != new_settings.get(key)]
    return [{"key": key, "from": old_settings.get(key), "to": new_settings.get(key)} for key in changed_keys]


def _flat_settings(version: Version) -> dict[str, Any]:
    """Return a version's recipe as a flat dict, plus the digest of each model's weights.

    The digests are included because a model's weights can change while its name stays the same.
    """
    weights_digest_by_stage = {name: stage.get("weights") for name, stage in version.stages.items()}
    return dict(_flatten(version.manifest["recipe"] | {"weights": weights_digest_by_stage}))


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (path, value) for each value in nested dicts and lists of dicts, such as ("sources[0].audio", "clips").

    Values that are None are left out.
    """
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten(child, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and all(isinstance(child, dict) for child in value):
        for index, child in enumerate(value):
            yield from _flatten(child, f"{path}[{index}]")
    elif value is not None:
        yield path, value


def _identical_row_groups(old_uri: str, new_uri: str) -> set[int]:
    """Return the indexes of the row groups that have the same bytes in both Parquet files, and so need not be read."""
    digests = zip(row_group_digests(old_uri), row_group_digests(new_uri), strict=False)
    return {index for index, (old_digest, new_digest) in enumerate(digests) if old_digest == new_digest}


def _load_clips(db: Database, version: Version, side: str, skip_groups: set[int]) -> None:
    """Load a version's clips, except the row groups in `skip_groups`, as the view `clips_SIDE`.

    The view has the columns of `_CLIP_SCHEMA`, and `name`, a copy of `id` that is shown in examples.
    """
    batches = read_batches(version.table("clips"), _CLIP_SCHEMA.names, skip_groups=skip_groups)
    db.load(f"loaded_clips_{side}", _CLIP_SCHEMA, (_digest_long_extras(batch) for batch in batches))
    db.view(f"clips_{side}", f"SELECT *, id AS name FROM loaded_clips_{side}")


def _load_pairs(db: Database, version: Version, side: str) -> None:
    """Load a version's pairs as the table `pairs_SIDE`. A pair's `id` does not depend on which clip won.

    The other columns are `split`, `winner` (the digest of the chosen audio) and `name`, such as "a.wav over b.wav".
    """
    db.load_file("loaded_pairs", version.table("pairs"), _PAIR_COLUMNS)
    db.create(
        f"pairs_{side}",
        """
        SELECT
            md5(list_sort([chosen.content, rejected.content])::VARCHAR || chosen.prompt) AS id,
            split,
            chosen.content AS winner,
            chosen.name || ' over ' || rejected.name AS name
        FROM loaded_pairs""",
    )


def _digest_long_extras(clips: pa.RecordBatch) -> pa.RecordBatch:
    """Replace each long value in the `extras` column with a digest of all its keys except `split`.

    Every clip that is cut from a recording repeats the recording's `extras`, and the copies may not fit in memory.
    """
    longest_bytes = pc.max(pc.binary_length(clips["extras"])).as_py() or 0
    if longest_bytes <= _MAX_EXTRAS_BYTES:
        return clips
    # Each distinct value is hashed once. `.dictionary` has those values, and `.indices` maps each clip to one of them.
    encoded_extras = clips["extras"].dictionary_encode()
    # In a JSON merge patch, a null value deletes its key.
    digested = select_in_memory(
        f"""
        json_merge_patch(extras, json_object('split', NULL)) AS without_split,
        if(strlen(without_split) > {_MAX_EXTRAS_BYTES}, json_object('digest', md5(without_split))::VARCHAR, extras)
            AS shortened""",
        pa.table({"extras": encoded_extras.dictionary}),
    )
    extras = digested["shortened"].combine_chunks().take(encoded_extras.indices)
    return clips.set_column(clips.schema.get_field_index("extras"), "extras", extras)


def _compare_tables(db: Database, table: str, aspects: dict[str, str], examples: int) -> dict[str, Any]:
    """Join `TABLE_old` with `TABLE_new` by `id`, and return the count of each kind of change and some examples.

    `aspects` maps a label, such as "captions", to the SQL expression whose change gets that label. The result is like
    `{"added": 1, "removed": 0, "changed": 0, "moved": 0, "examples": [{"change": ..., "id": ..., "detail": ...}]}`.
    """
    label_if_changed_sql = []
    for label, expression in aspects.items():
        old_value = expression.format(side="old")
        new_value = expression.format(side="new")
        label_if_changed_sql.append(f"CASE WHEN {old_value} IS DISTINCT FROM {new_value} THEN '{label}' END")
    # A row that only one version has gets a null split on the other side. `concat_ws` skips nulls, so the column
    # `aspects` lists the labels of what changed, such as "audio, captions".
    db.create(
        "differing",
        f"""
        SELECT
            coalesce(new.name, old.name) AS name,
            old.split AS old_split,
            new.split AS new_split,
            concat_ws(', ', {", ".join(label_if_changed_sql)}) AS aspects
        FROM {table}_old AS old FULL JOIN {table}_new AS new USING (id)
        WHERE old_split IS DISTINCT FROM new_split OR aspects <> ''""",
    )
    counts = {}
    example_rows = []
    for change in CHANGE_KINDS:
        query = _CHANGE_QUERIES[change]
        counts[change] = db.value(f"SELECT count(*) FROM ({query})")
        for name, detail in db.rows(f"{query} ORDER BY ALL LIMIT {examples}"):
            example_rows.append({"change": change, "id": name, "detail": detail})
    return {**counts, "examples": example_rows}
