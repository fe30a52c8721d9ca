"""Render the report's HTML from the template page.html.

When a version is published, its statistics and a choice of sample clips are saved as its `figures`. The report reads
only those and the samples' audio, so its cost does not grow with the dataset.

A version is one immutable snapshot of a dataset. The store is the folder that keeps a dataset's versions and arrays. A
stage is a computation that runs on every clip, such as a codec. A clip's `STAGE_at` says where that stage's arrays are
stored.
"""

import json
import posixpath
from typing import Any

import jinja2

from audiotok.outputs.report.durations import format_duration
from audiotok.outputs.report.samples import SAMPLE_SECONDS, ReportSampler
from audiotok.store.stage_columns import Column
from audiotok.store.versions import Version

MAX_TEXT_CHARACTERS = 400

# These are the defaults for versions that lack them.
_OPTIONAL_FIGURES: dict[str, Any] = {"lost_hours": {}, "cut": None, "scores": [], "conditions": {}}


def render_report(version: Version, identity: str = "", earlier_page: bytes = b"") -> bytes:
    """Return the report as UTF-8.

    `identity` goes into a <meta> tag, by which an export recognizes its own page. Audio that has not changed is copied
    from `earlier_page`.
    """
    [figures_row] = version.rows("figures")  # This table has a single row, which holds one JSON object.
    figures = json.loads(figures_row["json"])
    sampler = ReportSampler(version, figures["recordings"], earlier_page)
    samples = _samples_with_media(version, figures, sampler)

    template = _jinja_environment().get_template("page.html")
    page = template.render(
        _OPTIONAL_FIGURES | figures | samples,
        identity=identity,
        stage_columns=_displayed_stage_columns(version),
        # Older versions have these in place of `scores`. audiotok 0.1 saved them together with the other histograms.
        stage_histograms=figures.get("stage_histograms", figures["histograms"]),
        dataset_name=dataset_name(version.store),
        version_number=version.number,
        manifest=version.manifest,
        codebooks=sampler.codebook_usage(figures["token_places"]),
        decoder_error=sampler.decoder_error,
        media_index=sampler.media.index(),
        sample_seconds=SAMPLE_SECONDS,
    )
    return page.encode(errors="replace")


def _samples_with_media(version: Version, figures: dict[str, Any], sampler: ReportSampler) -> dict[str, Any]:
    """Return the sample clips of `figures`, with audio and a spectrogram added to each clip.

    The result has three lists:

    - `clips` has ordinary clips.
    - `pairs` has preference pairs, each with a `chosen` and a `rejected` clip.
    - `worst` has a dict for each quality score, whose `clips` are those that scored worst. Their tokens are not
      decoded.
    """
    tokens_column = version.column("tokens")
    clips = []
    for clip in figures["clips"]:
        token_location = clip[f"{tokens_column.stage}_at"] if tokens_column else None
        clips.append(sampler.with_media(clip, token_location))

    pairs = []
    for pair in figures["pairs"]:
        clip_by_side = {side: sampler.with_media(pair[side], pair[f"{side}_at"]) for side in ("chosen", "rejected")}
        pairs.append(pair | clip_by_side)

    worst_by_score = []
    for score in figures.get("worst", ()):
        worst_clips = [sampler.with_media(clip, token_location=None) for clip in score["clips"]]
        worst_by_score.append(score | {"clips": worst_clips})
    return {"clips": clips, "pairs": pairs, "worst": worst_by_score}


def _displayed_stage_columns(version: Version) -> list[Column]:
    """Return the stages' columns that describe the audio. Arrays, and columns that hold their lengths, are left out."""
    length_columns = {column.lengths for column in version.columns}
    return [column for column in version.columns if not column.is_array and column.name not in length_columns]


def _jinja_environment() -> jinja2.Environment:
    """Return a Jinja environment that loads this package's templates, with the filters that they use."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("audiotok.outputs.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        text=_truncated_text,
        counted=_counted,
        thousands="{:,}".format,
        percent="{:.0%}".format,
        duration=format_duration,
    )
    return environment


def _counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 clip" or "1,200 clips"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _truncated_text(value: object) -> str:
    """Return a user's value as text of a limited length: "not set" for None, and JSON for anything but a string.

    Jinja escapes the text afterwards.
    """
    if value is None:
        return "not set"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_TEXT_CHARACTERS:
        return f"{text[:MAX_TEXT_CHARACTERS]}…"
    return text


def dataset_name(store: str) -> str:
    """Return the name of the store's folder, or that of its parent if the folder is just called "store"."""
    parent, name = posixpath.split(store)
    if name == "store":
        return posixpath.basename(parent) or name
    return name
