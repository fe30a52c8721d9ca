"""Compare the edits of two published versions. A version has a table of its edits only if it had any."""

from typing import Any

from audiotok.io.database import Database
from audiotok.io.user_values import short_repr
from audiotok.store.versions import Version

EDIT_FIELDS = ("action", "text", "speaker")
_NO_EDIT = dict.fromkeys(EDIT_FIELDS)
_PAST_TENSE = {"drop": "dropped", "keep": "kept"}


def published_edits(version: Version) -> dict[str, dict[str, Any]]:
    """Return a version's edits by id. Each has the `EDIT_FIELDS`, and `matched`, which is False if it named no clip."""
    if "edits" not in version.manifest["digests"] or not version.is_readable("edits"):
        return {}
    return {row.pop("id"): row for row in version.rows("edits")}


def compare_edits(db: Database, old: Version, new: Version, examples: int) -> dict[str, Any] | None:
    """Return the number of ids whose edit differs between the versions, with examples, or None if there are none.

    The view `clips_old` has those of the old version's clips that may have changed.
    """
    old_edits, new_edits = (
        {clip_id: edit for clip_id, edit in published_edits(version).items() if edit.pop("matched")}
        for version in (old, new)
    )
    changed_ids = sorted(key for key in old_edits | new_edits if old_edits.get(key) != new_edits.get(key))
    if not changed_ids:
        return None
    shown_ids = changed_ids[:examples]
    query = (
        "SELECT nfc_normalize(id) AS key, captions[1], speaker FROM clips_old WHERE list_contains(?::VARCHAR[], key)"
    )
    before_by_id = {key: {"text": text, "speaker": speaker} for key, text, speaker in db.rows(query, shown_ids)}
    details = [
        _describe(old_edits.get(key, _NO_EDIT), new_edits.get(key, _NO_EDIT), before_by_id.get(key, {}))
        for key in shown_ids
    ]
    listed = [{"id": key, "detail": detail} for key, detail in zip(shown_ids, details, strict=True)]
    return {"changed": len(changed_ids), "examples": listed}


def _describe(old: dict[str, Any], new: dict[str, Any], clip_before: dict[str, Any]) -> str:
    """Return a phrase such as "kept; text 'helo' to 'hello'"."""
    phrases = []
    if old["action"] != new["action"]:
        phrases.append(_PAST_TENSE[new["action"]] if new["action"] else f"no longer {_PAST_TENSE[old['action']]}")
    for field in ("text", "speaker"):
        before = clip_before.get(field) or old[field]
        if old[field] == new[field]:
            continue
        if new[field] is None:
            phrases.append(f"{field} no longer {short_repr(before)}")
        elif before and before != new[field]:
            phrases.append(f"{field} {short_repr(before)} to {short_repr(new[field])}")
        else:
            phrases.append(f"{field} set to {short_repr(new[field])}")
    return "; ".join(phrases)
