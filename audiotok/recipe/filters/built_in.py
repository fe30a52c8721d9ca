"""The built-in filters, in the order in which they run.

Each filter gets one row as `clip`, and its own value from the recipe. It returns None to keep the row, or a string that
says why the row is rejected. A filter with `after="ingest"` needs only the user's table. The others run once the audio
has been measured.

`clip` maps the columns of the user's table to their values. It also has `captions`, a list. Once the audio has been
measured, it has `seconds`, `sample_rate`, `rms` (the linear level), `clipped` (the fraction of samples at full scale)
and `content` (a hash of the audio).
"""

import math

from pydantic import NonNegativeFloat, PositiveFloat

from audiotok.io.digests import hash_to_fraction
from audiotok.io.user_values import parse_number, short_repr
from audiotok.recipe import Settings, Share
from audiotok.recipe.conditions import Where, describe_failed_condition
from audiotok.recipe.filters.registry import Clip, register_filter


@register_filter("require_caption", bool, reason="no_caption", after="ingest")
def _require_caption(clip: Clip, _enabled: bool) -> str | None:
    return None if clip["captions"] else "the row has no caption"


# The `where` filter rejects a row in which any column fails its condition, as in `where: {lang: en}`.
register_filter("where", Where, after="ingest")(describe_failed_condition)


@register_filter("require_resolution", bool, reason="no_resolution", after="ingest")
def _require_resolution(clip: Clip, _enabled: bool) -> str | None:
    """Reject a video's row unless it gives a positive width and height.

    They may be in a `resolution` column, as a dict, a list or text such as `640x480`. Or they may be in the columns
    `width` and `height`.
    """
    resolution = clip.get("resolution") or [clip.get("width"), clip.get("height")]
    if isinstance(resolution, dict):
        dimensions = list(resolution.values())
    elif isinstance(resolution, str):
        dimensions = resolution.lower().split("x")
    elif isinstance(resolution, int | float):
        dimensions = [resolution]  # One number is not enough, so this row is rejected below.
    else:
        dimensions = resolution
    if len(dimensions) >= 2 and all(_is_positive_number(dimension) for dimension in dimensions):
        return None
    return f"resolution is {short_repr(clip.get('resolution'))}"


def _is_positive_number(value: object) -> bool:
    number = parse_number(value)
    return number is not None and number > 0


def _video_seconds(clip: Clip) -> float | None:
    """Return a video's length from the columns `num_frames` and `fps`, or None unless both are positive numbers."""
    fps = parse_number(clip.get("fps")) or 0
    frame_count = parse_number(clip.get("num_frames")) or 0
    if fps > 0 and frame_count > 0:
        return frame_count / fps
    return None


@register_filter("require_frames", bool, reason="no_frames", after="ingest")
def _require_frames(clip: Clip, _enabled: bool) -> str | None:
    """Reject a video's row unless it gives a positive frame rate and frame count."""
    if _video_seconds(clip):
        return None
    return f"fps is {clip.get('fps')} and num_frames is {clip.get('num_frames')}"


@register_filter("max_video_seconds", PositiveFloat, reason="video_too_long", after="ingest")
def _max_video_seconds(clip: Clip, max_seconds: float) -> str | None:
    """Reject a video that is too long, by its frames or else by its `duration`. A video of unknown length is kept."""
    seconds = _video_seconds(clip) or parse_number(clip.get("duration")) or 0
    if seconds > max_seconds:
        return f"{seconds:g} s is over {max_seconds:g} s"
    return None


@register_filter("min_seconds", NonNegativeFloat, reason="too_short")
def _min_seconds(clip: Clip, min_seconds: float) -> str | None:
    if clip["seconds"] < min_seconds:
        return f"{clip['seconds']:g} s is under {min_seconds:g} s"
    return None


@register_filter("max_seconds", PositiveFloat, reason="too_long")
def _max_seconds(clip: Clip, max_seconds: float) -> str | None:
    if clip["seconds"] > max_seconds:
        return f"{clip['seconds']:g} s is over {max_seconds:g} s"
    return None


@register_filter("min_sample_rate", int, reason="low_sample_rate")
def _min_sample_rate(clip: Clip, min_rate_hz: int) -> str | None:
    if clip["sample_rate"] < min_rate_hz:
        return f"{clip['sample_rate']} Hz is under {min_rate_hz} Hz"
    return None


@register_filter("min_rms_db", float, reason="too_quiet")
def _min_rms_db(clip: Clip, min_db: float) -> str | None:
    rms_db = 20 * math.log10(max(clip["rms"], 1e-30))  # The floor avoids log(0).
    if rms_db < min_db:
        return f"{rms_db:.1f} dB is under {min_db:g} dB"
    return None


@register_filter("max_clipped", Share, reason="clipped")
def _max_clipped(clip: Clip, max_fraction: float) -> str | None:
    if clip["clipped"] > max_fraction:
        return f"{clip['clipped']:.2%} of the samples are at full scale"
    return None


class DropShort(Settings):
    """The settings of `drop_short`, which drops the fraction `share` of the clips shorter than `under_seconds`."""

    under_seconds: PositiveFloat
    share: Share


@register_filter("drop_short", DropShort, reason="dropped_short")
def _drop_short(clip: Clip, settings: DropShort) -> str | None:
    """Reject a random fraction of the short clips. The hash of its audio decides, so every run drops the same clips."""
    is_short = clip["seconds"] < settings.under_seconds
    # `hash_to_fraction` gives a repeatable number that is spread evenly from 0 to 1.
    if is_short and hash_to_fraction("drop_short", clip["content"]) < settings.share:
        return f"{clip['seconds']:g} s, and among the {settings.share:.0%} drawn"
    return None
