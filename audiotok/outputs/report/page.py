"""Fill in the template. It reads a version's figures and a few samples, so its cost does not grow with the corpus."""

import json
import posixpath

import jinja2

from audiotok.outputs.report.durations import format_duration
from audiotok.outputs.report.samples import SAMPLE_SECONDS, ReportSampler
from audiotok.store.versions import Version

MAX_TEXT_CHARACTERS = 400


def _text(value: object) -> str:
    """Users' text, cut to a length. Jinja escapes it."""
    if value is None:
        return "not set"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_TEXT_CHARACTERS else f"{text[:MAX_TEXT_CHARACTERS]}…"


def _name(store: str) -> str:
    folder, name = posixpath.split(store)
    return posixpath.basename(folder) or name if name == "store" else name


def render_report(version: Version, identity: str = "") -> bytes:
    [row] = version.rows("figures")
    figures = json.loads(row["json"])
    sampler = ReportSampler(version, figures["recordings"])
    tokens = version.column("tokens")
    clips = [sampler.sample(clip, clip[f"{tokens.stage}_at"] if tokens else None) for clip in figures["clips"]]
    pairs = [
        pair | {side: sampler.sample(pair[side], pair[f"{side}_at"]) for side in ("chosen", "rejected")}
        for pair in figures["pairs"]
    ]
    worst = [it | {"clips": [sampler.sample(clip, None) for clip in it["clips"]]} for it in figures.get("worst", ())]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("audiotok.outputs.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(text=_text, count="{:,}".format, share="{:.0%}".format, span=format_duration)
    lengths = {column.lengths for column in version.columns}  # of arrays, which say nothing of the sound
    page = templates.get_template("page.html").render(
        {"lost_hours": {}, "cut": None} | figures | {"clips": clips, "pairs": pairs, "worst": worst},
        identity=identity,
        values=[column for column in version.columns if not column.is_array and column.name not in lengths],
        measured=figures.get("stage_histograms", figures["histograms"]),  # the first release kept them together
        name=_name(version.store),
        number=version.number,
        manifest=version.manifest,
        codebooks=sampler.codebooks(figures["token_places"]),
        no_decoder=sampler.no_decoder,
        sample_seconds=SAMPLE_SECONDS,
    )
    return page.encode(errors="replace")
