"""What differs between two versions."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.database import Database, open_database, select_in_memory
from audiotok.io.parquet_batches import read_batches, row_group_digests
from audiotok.store.versions import Version

_CLIP_PARTS = {
    "audio": "{it}.content",
    "captions": "{it}.captions",
    "speaker": "{it}.speaker",
    # A change of `split` alone is a move. Parsing is slow, so only what differs as text is parsed.
    "columns": "CASE WHEN a.extras <> b.extras THEN json_merge_patch({it}.extras, json_object('split', NULL)) END",
}
_CLIPS = pa.schema(
    dict.fromkeys(("id", "split", "content", "speaker", "extras"), pa.string()) | {"captions": pa.list_(pa.string())}
)
_PAIRS = ["split", *(f"{side}.{field}" for side in ("chosen", "rejected") for field in ("content", "prompt", "name"))]
_LONG_BYTES = 1000
CHANGE_KINDS = ("added", "removed", "changed", "moved")


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and all(isinstance(inner, dict) for inner in value):
        for at, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{at}]")
    elif value is not None:
        yield path, value


def changed_settings(old: Version, new: Version) -> list[dict[str, Any]]:
    """The recipe's keys, and the digests of the models' weights, which may change under the same name."""

    def settings(version: Version) -> dict[str, Any]:
        weights = {name: stage.get("weights") for name, stage in version.stages.items()}
        return dict(_leaves(version.manifest["recipe"] | {"weights": weights}))

    before, after = settings(old), settings(new)
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return [{"key": key, "from": before.get(key), "to": after.get(key)} for key in keys]


def _compare(db: Database, rows: str, parts: dict[str, str], examples: int) -> dict[str, Any]:
    """Compare `ROWS_a` with `ROWS_b` by `id`. `parts` has a word for each expression of `{it}` that may change."""
    changed = ", ".join(
        f"CASE WHEN {value.format(it='a')} IS DISTINCT FROM {value.format(it='b')} THEN '{word}' END"
        for word, value in parts.items()
    )
    db.create(
        "differing",
        f"""
        SELECT coalesce(b.name, a.name) AS name, a.split AS before, b.split AS after, concat_ws(', ', {changed}) AS what
        FROM {rows}_a AS a FULL JOIN {rows}_b AS b USING (id) WHERE before IS DISTINCT FROM after OR what <> ''""",
    )
    queries = {
        "added": "SELECT name, after FROM differing WHERE before IS NULL",
        "removed": "SELECT name, before FROM differing WHERE after IS NULL",
        "changed": "SELECT name, what FROM differing WHERE before IS NOT NULL AND after IS NOT NULL AND what <> ''",
        "moved": "SELECT name, before || ' to ' || after FROM differing WHERE before <> after",
    }
    found: dict[str, Any] = {kind: db.value(f"SELECT count(*) FROM ({queries[kind]})") for kind in CHANGE_KINDS}
    found["examples"] = [
        {"change": kind, "id": name, "detail": detail}
        for kind in CHANGE_KINDS
        for name, detail in db.rows(f"{queries[kind]} ORDER BY ALL LIMIT {examples}")
    ]
    return found


def _groups_alike(old: str, new: str) -> set[int]:
    """Row groups that are the same bytes in both hold nothing that differs, so they need not be read."""
    return {at for at, (a, b) in enumerate(zip(row_group_digests(old), row_group_digests(new), strict=False)) if a == b}


def _with_long_columns_digested(clips: pa.RecordBatch) -> pa.RecordBatch:
    """Every clip that is cut from a recording has its columns, which together may be more than fits in memory."""
    if (pc.max(pc.binary_length(clips["extras"])).as_py() or 0) <= _LONG_BYTES:
        return clips
    distinct = clips["extras"].dictionary_encode()
    digested = select_in_memory(
        f"""json_merge_patch(extras, json_object('split', NULL)) AS compared,
        if(strlen(compared) > {_LONG_BYTES}, json_object('digest', md5(compared))::VARCHAR, extras)""",
        pa.table({"extras": distinct.dictionary}),
    )
    extras = digested[1].combine_chunks().take(distinct.indices)
    return clips.set_column(clips.schema.get_field_index("extras"), "extras", extras)


def _diff(db: Database, old: Version, new: Version, examples: int) -> dict[str, Any]:
    alike = _groups_alike(old.table("clips"), new.table("clips"))
    for version, which in ((old, "a"), (new, "b")):
        batches = read_batches(version.table("clips"), _CLIPS.names, skip_groups=alike)
        db.load(f"listed_{which}", _CLIPS, map(_with_long_columns_digested, batches))
        db.view(f"clips_{which}", f"SELECT *, id AS name FROM listed_{which}")
        db.load_file("compared", version.table("pairs"), _PAIRS)
        db.create(
            f"pairs_{which}",
            """
            SELECT md5(list_sort([chosen.content, rejected.content])::VARCHAR || chosen.prompt) AS id, split,
                chosen.content AS winner, chosen.name || ' over ' || rejected.name AS name FROM compared""",
        )
    return {
        "from": old.number,
        "to": new.number,
        "clips": _compare(db, "clips", _CLIP_PARTS, examples),
        "pairs": _compare(db, "pairs", {"winner": "{it}.winner"}, examples),
        "settings": changed_settings(old, new),
    }


def diff_versions(old: Version, new: Version, examples: int = 10) -> dict[str, Any]:
    """A clip is known by its id, and a pair by its prompt and its two sides' audio, whichever won."""
    with open_database() as db:
        return _diff(db, old, new, examples)


def changes_since(last: Version | None, new: Version) -> dict[str, Any] | None:
    """For the new version's manifest. A last version that is damaged must not keep a whole one from being published."""
    return diff_versions(last, new, 2) if last and last.is_readable("clips", "pairs") else None
