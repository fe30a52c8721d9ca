"""The pairs step: from settled records to a version's table of pairs."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files
from audiotok.io.database import literal
from audiotok.io.digests import digest_of
from audiotok.io.parquet import BATCH_ROWS, read_batches
from audiotok.io.values import as_number, plain
from audiotok.pairs.mining import mine_pairs
from audiotok.pairs.model import Pair, Side, Verdict
from audiotok.pairs.voting import count_votes
from audiotok.pipeline.run import Run
from audiotok.pipeline.verdicts import VERDICT
from audiotok.settings.pairs import PairTable
from audiotok.stages.probe import FACTS
from audiotok.store.versions import Version

REVISION = 1

_OUTCOMES = pa.schema(
    {
        "positions": pa.list_(pa.int64()),
        "verdict": VERDICT,
        **dict.fromkeys(("chosen", "rejected", "votes_for", "votes_against", "linked_group"), pa.int64()),
        **dict.fromkeys(("chosen_prompt", "rejected_prompt", "split"), pa.string()),
        "margin": pa.float64(),
    }
)


def token_stage(run: Run) -> str | None:
    return next((name for name in ("tokens", "codec") if name in run.indexes), None)


def _candidates(name: str, table: PairTable) -> str:
    """A pair table's records, or for mining with no table, each caption of each accepted clip."""
    by = plain(table.mine.by) if table.mine else None
    if table.table:
        prompt, which = "coalesce(captions[1], '')", f"source = {literal(name)}"
        score = "clap_score[1]" if by == "clap_score" else "extras ->> 'score'"
    else:
        prompt, which = "unnest(captions)", "role = 'clip' AND verdict IS NULL"
        score = "unnest(clap_score)" if by == "clap_score" else by if by in FACTS else "extras"
    return f"""
        SELECT position, source, vote, won, audio, content, {prompt} AS prompt, split, {score} AS score, verdict
        FROM settled WHERE {which}"""


class Pairing:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tables = {name: origin for name, origin in run.origins.items() if isinstance(origin, PairTable)}
        self._splits = run.recipe.splits
        inputs = [
            (run.db.checksum(_candidates(name, table)), table.mine and table.mine.model_dump())
            for name, table in self._tables.items()
        ]
        self.inputs = digest_of(REVISION, inputs, self._splits)
        # The published splits are an input too, unless they came from these very inputs. New shares deal all again.
        last = run.store.current()
        same_shares = last and last.manifest["pairing"] and last.manifest["pairing"]["splits"] == self._splits
        self._published = last if same_shares else None
        earlier = self._published.manifest["pairing"] if self._published else {}
        self.key: str = earlier["key"] if earlier.get("inputs") == self.inputs else digest_of(self.inputs, earlier)
        self.uri = run.cached("pairs", self.key)

    def description(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "key": self.key, "splits": self._splits, "tokens": token_stage(self._run)}

    def _sides(self, name: str, table: PairTable) -> Iterator[Side]:
        by = plain(table.mine.by) if table.mine else ""
        in_extras = not table.table and by not in ("clap_score", *FACTS)
        for *fields, score, verdict in self._run.db.stream(f"{_candidates(name, table)} ORDER BY position, prompt"):
            if in_extras:
                score = next((cell for column, cell in json.loads(score).items() if plain(column) == by), None)
            yield Side(*fields, as_number(score), verdict and Verdict(**verdict))  # type: ignore[call-arg]

    def write(self) -> str:
        """Decide every vote and take. Linking needs all pairs at once, so this one step holds them in memory."""
        from audiotok.pairs.linking import assign_splits  # SciPy's clustering is slow to import

        voted = (side for name, table in self._tables.items() if not table.mine for side in self._sides(name, table))
        pairs = list(count_votes(voted))
        for name, table in self._tables.items():
            if table.mine:
                pairs += mine_pairs(self._sides(name, table), table.mine)
        pairs.sort(key=lambda pair: sorted(pair.positions))
        assign_splits([pair for pair in pairs if not pair.verdict], self._splits, _published_splits(self._published))
        with files.writing(self.uri) as file, pq.ParquetWriter(file, _OUTCOMES, compression="zstd") as writer:
            for start in range(0, len(pairs), BATCH_ROWS):
                rows = list(map(_outcome, pairs[start : start + BATCH_ROWS]))
                writer.write_table(pa.Table.from_pylist(rows, _OUTCOMES))
        return self.uri


def _published_splits(version: Version | None) -> dict[frozenset[str], str]:
    rows = version.rows("pairs", ["chosen.content", "rejected.content", "split"]) if version else ()
    return {frozenset((row["chosen"]["content"], row["rejected"]["content"])): row["split"] for row in rows}


def _outcome(pair: Pair) -> dict[str, Any]:
    row = {name: getattr(pair, name, None) for name in _OUTCOMES.names}
    for name, side in (("chosen", pair.chosen), ("rejected", pair.rejected)):
        row[name], row[f"{name}_prompt"] = (side.position, side.prompt) if side else (None, None)
    return row


def gather_pairs(run: Run, outcomes: str | None) -> None:
    """Make `outcomes`; `fates`, the verdict that each record takes from its pairs; and `pairs`."""
    db = run.db
    db.load("outcomes", _OUTCOMES, read_batches(outcomes) if outcomes else [])
    db.create(
        "fates",
        """
        SELECT position, CASE WHEN count(verdict) = count(*) THEN min(verdict) END AS fate
        FROM (SELECT unnest(positions) AS position, verdict FROM outcomes) GROUP BY position""",
    )
    stage = token_stage(run)

    def side(name: str, it: str) -> str:
        fields = ", ".join(f"{field}: {it}.{field}" for field in ("content", "seconds", "start_s", "end_s", "extras"))
        frames, at = (f"{it}.{stage}_frames", f"{it}.{stage}_at") if stage else ("NULL::BIGINT", "NULL::INTEGER")
        name_it = f"{it}.id[length({it}.source) + 2:]"
        return f"""
            {{name: {name_it}, audio: {it}.path, prompt: {name}_prompt, frames: {frames}, {fields}}} AS {name},
            {at} AS {name}_at"""

    db.create(
        "pairs",
        f"""
        SELECT row_number() OVER (ORDER BY list_sort(positions), chosen_prompt) AS position, won.source, won.row,
            outcomes.split, votes_for, votes_against, margin, linked_group, won.shown_as = 'A' AS a_won,
            {side("chosen", "won")}, {side("rejected", "lost")}
        FROM outcomes JOIN settled won ON won.position = chosen JOIN settled lost ON lost.position = rejected
        WHERE outcomes.verdict IS NULL""",
    )
