"""Lhotse's cuts, as a row for each supervision, or for a cut that has none."""

from collections.abc import Collection
from typing import Any

from audiotok.errors import BadInput
from audiotok.ingest.cells import Row, malformed_row
from audiotok.ingest.formats.row_stream import Rows
from audiotok.ingest.formats.shell_commands import parse_decode_command

CUT_COLUMNS = ("audio", "start", "end", "channel")
_OWN = ("id", "text", "speaker", "language", "gender")


def is_cut_manifest(keys: Collection[str]) -> bool:
    """A mixed cut keeps its supervisions inside its tracks, and a padding cut has none."""
    is_mixed = "tracks" in keys and set(keys) <= {"id", "tracks", "transforms", "type"}
    return "type" in keys and (is_mixed or "supervisions" in keys or "feat_value" in keys)


def cuts_to_rows(cuts: Rows) -> Rows:
    for cut in cuts:
        if isinstance(cut, BadInput):
            yield cut
            continue
        listed = cut.get("supervisions")
        for supervision in listed if listed and isinstance(listed, list) else [None]:
            try:
                yield _row(cut, supervision)
            except BadInput as fault:
                yield BadInput(fault.reason, f"cut {cut.get('id')}: {fault.detail}")
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                yield malformed_row(f"cut {cut.get('id')} is not as Lhotse writes one: {error!r}")


def _unread(what: str) -> BadInput:
    return BadInput("unsupported_cut", f"{what}. Have Lhotse save its audio, with `save_audios`")


def _row(cut: Row, supervision: Row | None) -> Row:
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        raise _unread(f"it is a {cut['type']}")
    if not (recording := cut.get("recording")):
        raise BadInput("missing_audio", "it has no recording")
    if changes := [it["name"] for it in recording.get("transforms") or () if it["name"] != "Resample"]:
        raise _unread(f"its sound is changed by {changes[0]}")
    supervision = supervision or {"id": cut["id"], "start": 0, "duration": cut["duration"]}
    path, channel = _source(recording, supervision.get("channel", cut["channel"]))
    # Lhotse rounds the start and the length to samples, each by itself.
    rate_hz, start_s = recording["sampling_rate"], float(cut["start"] + supervision["start"])
    first, count = (int(round(seconds * rate_hz, 8) + 0.5) for seconds in (start_s, float(supervision["duration"])))
    is_whole = first == 0 and count >= recording["num_samples"]
    span = (None, None) if is_whole else (round(first / rate_hz, 9), round((first + count) / rate_hz, 9))
    custom = {key: it for owner in (cut, supervision) for key, it in (owner.get("custom") or {}).items()}
    own = {key: supervision[key] for key in _OWN if key in supervision}
    return custom | own | dict(zip(CUT_COLUMNS, (path, *span, channel), strict=True))


def _source(recording: Row, channels: Any) -> tuple[str, int | None]:
    """The file that holds these channels of a recording, and which of its own that is, unless it is all."""
    wanted = set(channels) if isinstance(channels, list) else {channels}
    source = next((it for it in recording["sources"] if wanted <= set(it["channels"])), None)
    if not source or 1 < len(wanted) < len(source["channels"]):
        raise _unread(f"its channels {sorted(wanted)} are neither one channel nor one whole file")
    channel = source["channels"].index(*wanted) if len(wanted) < len(source["channels"]) else None
    if source["type"] == "command":
        path, picked = parse_decode_command(source["source"])
        return path, channel if picked is None else picked
    if source["type"] not in ("file", "url"):
        raise _unread(f"its source is of the type {source['type']}")
    return source["source"], channel
