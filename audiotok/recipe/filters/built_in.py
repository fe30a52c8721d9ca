"""The filters on a row's cells and on the facts of its sound, in the order in which they are asked."""

import math

from pydantic import NonNegativeFloat, PositiveFloat

from audiotok.io.digests import hash_to_fraction
from audiotok.io.user_values import parse_number, short_repr
from audiotok.recipe import Settings, Share
from audiotok.recipe.conditions import Where, describe_failed_condition
from audiotok.recipe.filters.registry import Clip, register_filter


@register_filter("require_caption", bool, "no_caption", "ingest")
def _require_caption(clip: Clip, _on: bool) -> str | None:
    return None if clip["captions"] else "the row has no caption"


register_filter("where", Where, after="ingest")(describe_failed_condition)


@register_filter("require_resolution", bool, "no_resolution", "ingest")
def _require_resolution(clip: Clip, _on: bool) -> str | None:
    resolution = clip.get("resolution") or {side: clip.get(side) for side in ("width", "height")}
    sides = resolution.values() if isinstance(resolution, dict) else resolution
    sides = sides.lower().split("x") if isinstance(sides, str) else sides
    known = not isinstance(sides, int | float) and len(sides) >= 2 and all((parse_number(n) or 0) > 0 for n in sides)
    return None if known else f"resolution is {short_repr(clip.get('resolution'))}"


def _video_seconds(clip: Clip) -> float | None:
    fps, frames = parse_number(clip.get("fps")) or 0, parse_number(clip.get("num_frames")) or 0
    return frames / fps if fps > 0 and frames > 0 else None


@register_filter("require_frames", bool, "no_frames", "ingest")
def _require_frames(clip: Clip, _on: bool) -> str | None:
    return None if _video_seconds(clip) else f"fps is {clip.get('fps')} and num_frames is {clip.get('num_frames')}"


@register_filter("max_video_seconds", PositiveFloat, "video_too_long", "ingest")
def _max_video_seconds(clip: Clip, most: float) -> str | None:
    seconds = _video_seconds(clip) or parse_number(clip.get("duration")) or 0
    return f"{seconds:g} s is over {most:g} s" if seconds > most else None


@register_filter("min_seconds", NonNegativeFloat, "too_short")
def _min_seconds(clip: Clip, least: float) -> str | None:
    return f"{clip['seconds']:g} s is under {least:g} s" if clip["seconds"] < least else None


@register_filter("max_seconds", PositiveFloat, "too_long")
def _max_seconds(clip: Clip, most: float) -> str | None:
    return f"{clip['seconds']:g} s is over {most:g} s" if clip["seconds"] > most else None


@register_filter("min_sample_rate", int, "low_sample_rate")
def _min_sample_rate(clip: Clip, least: int) -> str | None:
    return f"{clip['sample_rate']} Hz is under {least} Hz" if clip["sample_rate"] < least else None


@register_filter("min_rms_db", float, "too_quiet")
def _min_rms_db(clip: Clip, least: float) -> str | None:
    level = 20 * math.log10(max(clip["rms"], 1e-30))
    return f"{level:.1f} dB is under {least:g} dB" if level < least else None


@register_filter("max_clipped", Share, "clipped")
def _max_clipped(clip: Clip, most: float) -> str | None:
    return f"{clip['clipped']:.2%} of the samples are at full scale" if clip["clipped"] > most else None


class DropShort(Settings):
    under_seconds: PositiveFloat
    share: Share


@register_filter("drop_short", DropShort, "dropped_short")
def _drop_short(clip: Clip, drop: DropShort) -> str | None:
    drawn = clip["seconds"] < drop.under_seconds and hash_to_fraction("drop_short", clip["content"]) < drop.share
    return f"{clip['seconds']:g} s, and among the {drop.share:.0%} drawn" if drawn else None
