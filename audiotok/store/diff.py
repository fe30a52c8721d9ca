"""What differs between two versions."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from audiotok.io.database import Database, open_database
from audiotok.io.parquet import read_batches
from audiotok.store.versions import Version

_CLIP_PARTS = {"content": "audio", "captions": "captions", "speaker": "speaker", "extras": "columns"}
_CLIPS = pa.schema(dict.fromkeys(("id", "split", *_CLIP_PARTS), pa.string()) | {"captions": pa.list_(pa.string())})
_PAIRS = ["split", *(f"{side}.{field}" for side in ("chosen", "rejected") for field in ("content", "prompt", "name"))]
_CHANGED = ", ".join(f"if(a.{it} IS DISTINCT FROM b.{it}, '{word}', NULL)" for it, word in _CLIP_PARTS.items())
KINDS = ("added", "removed", "changed", "moved")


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


def _compare(db: Database, rows: str, changed: str, examples: int) -> dict[str, Any]:
    """Compare `ROWS_a` with `ROWS_b` by `id`."""
    a, b = f"{rows}_a AS a", f"{rows}_b AS b"
    queries = {
        "added": f"SELECT name, split AS detail FROM {b} ANTI JOIN {a} USING (id)",
        "removed": f"SELECT name, split AS detail FROM {a} ANTI JOIN {b} USING (id)",
        "changed": f"SELECT b.name, {changed} AS detail FROM {a} JOIN {b} USING (id) WHERE detail <> ''",
        "moved": f"SELECT b.name, a.split || ' to ' || b.split FROM {a} JOIN {b} USING (id) WHERE a.split <> b.split",
    }
    found: dict[str, Any] = {kind: db.value(f"SELECT count(*) FROM ({queries[kind]})") for kind in KINDS}
    found["examples"] = [
        {"change": kind, "id": name, "detail": detail}
        for kind in KINDS
        for name, detail in db.rows(f"{queries[kind]} ORDER BY ALL LIMIT {examples}")
    ]
    return found


def _diff(db: Database, old: Version, new: Version, examples: int) -> dict[str, Any]:
    but_split = "json_merge_patch(extras, json_object('split', NULL)) AS extras"
    for version, which in ((old, "a"), (new, "b")):
        db.load("compared", _CLIPS, read_batches(version.table("clips"), _CLIPS.names))
        db.create(f"clips_{which}", f"SELECT * REPLACE ({but_split}), id AS name FROM compared")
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
        "clips": _compare(db, "clips", f"concat_ws(', ', {_CHANGED})", examples),
        "pairs": _compare(db, "pairs", "if(a.winner <> b.winner, 'winner', '')", examples),
        "settings": changed_settings(old, new),
    }


def diff(old: Version, new: Version, examples: int = 10) -> dict[str, Any]:
    """A clip is known by its id, and a pair by its prompt and its two sides' audio, whichever won."""
    with open_database() as db:
        return _diff(db, old, new, examples)


def changes_since(last: Version | None, new: Version) -> dict[str, Any] | None:
    """For the new version's manifest. A last version that is damaged must not keep a whole one from being published."""
    return diff(last, new, 2) if last and last.is_readable("clips", "pairs") else None
