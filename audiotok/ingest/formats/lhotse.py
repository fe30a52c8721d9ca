"""Convert the cuts of a Lhotse manifest to rows.

In Lhotse, a cut is a time span of a recording, and a supervision is an annotated segment of a cut. Each supervision
becomes one row. A cut with no supervision becomes one row too. A recording has one or more "sources", which are files
or commands that each give some of its channels. A `BadInput` takes the place of a row that cannot be read.
"""

from collections.abc import Collection
from typing import Any

from audiotok.errors import BadInput
from audiotok.ingest.cells import Row, malformed_row
from audiotok.ingest.formats.row_stream import Rows
from audiotok.ingest.formats.shell_commands import parse_decode_command

CUT_COLUMNS = ("audio", "start", "end", "channel")  # Every row has these.
_SUPERVISION_FIELDS = ("id", "text", "speaker", "language", "gender")
_MIXED_CUT_KEYS = {"id", "tracks", "transforms", "type"}


def is_cut_manifest(keys: Collection[str]) -> bool:
    """Return True if JSON objects with these keys are Lhotse cuts."""
    # Most cuts have "supervisions". A mixed cut keeps them inside its tracks, and a padding cut has none.
    is_mixed_cut = "tracks" in keys and set(keys) <= _MIXED_CUT_KEYS
    is_padding_cut = "feat_value" in keys
    return "type" in keys and ("supervisions" in keys or is_mixed_cut or is_padding_cut)


def cuts_to_rows(cuts: Rows) -> Rows:
    """Yield a row for each supervision and for each cut without one, or a BadInput where it cannot be read."""
    for cut in cuts:
        if isinstance(cut, BadInput):
            yield cut
            continue
        supervisions = cut.get("supervisions")
        if not (supervisions and isinstance(supervisions, list)):
            supervisions = [None]  # This gives one row for the whole cut.
        for supervision in supervisions:
            try:
                yield _supervision_to_row(cut, supervision)
            except BadInput as error:
                yield BadInput(error.reason, f"cut {cut.get('id')}: {error.detail}")
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                yield malformed_row(f"cut {cut.get('id')} is not as Lhotse writes one: {error!r}")


def _supervision_to_row(cut: Row, supervision: Row | None) -> Row:
    """Return the row for one supervision of a cut, or for the whole cut if `supervision` is None.

    The row has `CUT_COLUMNS`, any of `_SUPERVISION_FIELDS` that are present, and the `custom` fields of both objects.
    """
    recording = _get_recording(cut)
    supervision = supervision or {"id": cut["id"], "start": 0, "duration": cut["duration"]}
    path, channel = _find_file_and_channel(recording, supervision.get("channel", cut["channel"]))
    start_s, end_s = _span_in_recording(recording, cut, supervision)

    row: Row = {}
    for cut_or_supervision in (cut, supervision):
        custom_fields = cut_or_supervision.get("custom") or {}
        row.update(custom_fields.items())
    for field in _SUPERVISION_FIELDS:
        if field in supervision:
            row[field] = supervision[field]
    row.update(audio=path, start=start_s, end=end_s, channel=channel)
    return row


def _get_recording(cut: Row) -> Any:
    """Return a cut's recording. Raise BadInput if Lhotse would mix, pad or transform its audio when loading it."""
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        raise _unsupported_cut(f"it is a {cut['type']}")
    recording = cut.get("recording")
    if not recording:
        raise BadInput("missing_audio", "it has no recording")
    transforms = recording.get("transforms") or ()
    unsupported = [transform["name"] for transform in transforms if transform["name"] != "Resample"]
    if unsupported:
        raise _unsupported_cut(f"its sound is changed by {unsupported[0]}")
    return recording


def _span_in_recording(recording: Row, cut: Row, supervision: Row) -> tuple[float | None, float | None]:
    """Return a supervision's start and end in seconds, or (None, None) if it covers the whole recording."""
    rate_hz = recording["sampling_rate"]
    start_s = float(cut["start"] + supervision["start"])
    duration_s = float(supervision["duration"])
    # Lhotse rounds the start and the duration to whole samples separately, with halves rounded up.
    # Rounding to 8 decimals first removes floating-point error. The results are rounded to nanoseconds.
    first_sample = int(round(start_s * rate_hz, 8) + 0.5)
    sample_count = int(round(duration_s * rate_hz, 8) + 0.5)
    if first_sample == 0 and sample_count >= recording["num_samples"]:
        return None, None
    return round(first_sample / rate_hz, 9), round((first_sample + sample_count) / rate_hz, 9)


def _find_file_and_channel(recording: Row, channels: Any) -> tuple[str, int | None]:
    """Return the file that holds the given channels of a recording, and the channel to read in that file.

    `channels` is one channel number or a list. The returned channel is None if the whole file is wanted.
    """
    wanted_channels = set(channels) if isinstance(channels, list) else {channels}
    sources_with_channels = (source for source in recording["sources"] if wanted_channels <= set(source["channels"]))
    source = next(sources_with_channels, None)
    # One channel of a file can be read, or all of them, but not a subset such as two out of four.
    if not source or 1 < len(wanted_channels) < len(source["channels"]):
        raise _unsupported_cut(f"its channels {sorted(wanted_channels)} are neither one channel nor one whole file")
    is_whole_file = len(wanted_channels) >= len(source["channels"])
    # If it is not the whole file, `wanted_channels` has exactly one channel.
    channel = None if is_whole_file else source["channels"].index(*wanted_channels)

    if source["type"] == "command":
        path, command_channel = parse_decode_command(source["source"])
        return path, channel if command_channel is None else command_channel
    if source["type"] not in ("file", "url"):
        raise _unsupported_cut(f"its source is of the type {source['type']}")
    return source["source"], channel


def _unsupported_cut(cause: str) -> BadInput:
    return BadInput("unsupported_cut", f"{cause}. Have Lhotse save its audio, with `save_audios`")
