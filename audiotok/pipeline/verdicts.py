"""Why a record is rejected, as SQL. A verdict is NULL, or a reason, a detail and whether the input is broken."""

import json
from functools import partial
from typing import get_args

import pyarrow as pa

from audiotok.errors import AudiotokError
from audiotok.filters import FILTERS, After
from audiotok.pairs.model import Verdict
from audiotok.pipeline.run import Run
from audiotok.stages.probe import FACTS

VERDICT = pa.struct({"reason": pa.string(), "detail": pa.string(), "broken": pa.bool_()})

_ROW = ("id", "source", "audio", "captions", "speaker", "group_name", "split", "extras")
_SEEN: dict[After, tuple[str, ...]] = {
    "ingest": _ROW,
    "probe": (*_ROW, "content", *FACTS),
    "clap": (*_ROW, "content", *FACTS, "clap_score"),
}


def fault(reason: str, detail: str, broken: str = "true") -> str:
    return f"CASE WHEN {reason} IS NOT NULL THEN {{reason: {reason}, detail: {detail}, broken: {broken}}} END"


def stage_fault(table: str) -> str:
    return fault(f"{table}.reason", f"{table}.detail")


def _chosen(run: Run, after: After) -> dict[str, object]:
    return {name: it for name, it in run.recipe.filters.items() if FILTERS[name].after == after and it is not False}


def filtered(run: Run, after: After, applies: str) -> str:
    """The verdict of the recipe's filters for that point of the run, on the records where `applies` holds."""
    if not _chosen(run, after):
        return "NULL"
    return f"CASE WHEN {applies} THEN filters_after_{after}(to_json(struct_pack({', '.join(_SEEN[after])}))) END"


def define_filters(run: Run) -> None:
    aliases = {reader.name: reader.aliases for reader in run.readers}
    for after in get_args(After):
        if chosen := _chosen(run, after):
            run.db.define(f"filters_after_{after}", partial(_first_refusal, chosen, aliases), VERDICT)


def _first_refusal(chosen: dict[str, object], aliases: dict[str, dict[str, str]], record: str) -> Verdict | None:
    own = json.loads(record)
    own["group"] = own.pop("group_name")
    columns = json.loads(own.pop("extras")) | {column: own[field] for column, field in aliases[own["source"]].items()}
    # A table's own `id` or `source` column is what a user who writes that name means.
    clip = columns | own | {name: columns[name] for name in ("id", "source") if name in columns}
    for name, setting in chosen.items():
        try:
            detail = FILTERS[name].check(clip, setting)
        except Exception as error:
            raise AudiotokError(f"The filter {name} failed on {own['id']}: {error!r}") from error
        if isinstance(detail, str):
            return Verdict(FILTERS[name].reason, detail)
        if detail is not None:
            raise AudiotokError(
                f"The filter {name} gave {detail!r}. It should give None to keep a row, or say why not."
            )
    return None


def judged(run: Run, records: str) -> str:
    """Add to some records what is known so far: `digest`, `content` (the key of results), the facts and `verdict`."""
    has_tokens = "tokens" in run.indexes
    facts = [f"stored_probe.{fact}" for fact in FACTS if fact != "seconds"]
    return f"""
        SELECT * EXCLUDE (fault),
            coalesce(early_verdict, fault, {filtered(run, "probe", "peak IS NOT NULL")}) AS verdict
        FROM (
            SELECT digested.*, {", ".join(facts)},
                coalesce(stored_probe.seconds, {"stored_tokens.seconds" if has_tokens else "NULL"}) AS seconds,
                coalesce({stage_fault("stored_probe")},
                    {stage_fault("stored_tokens") if has_tokens else "NULL"}) AS fault
            FROM (
                SELECT given.*, digest, CASE
                    WHEN ready_made THEN md5(digest || ':' || coalesce(archive_key, ''))
                    WHEN start_s IS NOT NULL THEN md5(digest || printf('@%.9f-%.9f', start_s, coalesce(end_s, 0)))
                    ELSE digest END AS content
                FROM ({records}) AS given LEFT JOIN stored_digest ON stored_digest.key = file_key
            ) AS digested
            LEFT JOIN stored_probe ON stored_probe.key = content
            {"LEFT JOIN stored_tokens ON stored_tokens.key = content" if has_tokens else ""}
        )"""
