"""The last verdicts, and a version's tables of clips and of rows."""

from functools import partial

import pyarrow as pa

from audiotok.pipeline.backlog import AUDIO_NEEDS, CAPTIONS, SCORE_KEY
from audiotok.pipeline.duplicates import settle_duplicates
from audiotok.pipeline.run import Run
from audiotok.pipeline.verdicts import fault, filtered, stage_fault
from audiotok.settings.splits import split_of
from audiotok.stages.probe import FACTS


def place(table: str) -> str:
    return f"CASE WHEN {table}.key IS NOT NULL THEN {{shard: {table}.shard, row: {table}.shard_row}} END"


def _caption_results(run: Run, records: int) -> None:
    scored = "clap_score" in run.indexes
    run.db.create_in_parts(
        "caption_results",
        f"""
        SELECT position, list({place("stored_clap")} ORDER BY nth) AS places,
            min({stage_fault("stored_clap")}) AS fault,
            list(text_tokens ORDER BY nth) AS tokens {", list(clap_score ORDER BY nth) AS scores" if scored else ""}
        FROM ({CAPTIONS}) JOIN stored_clap ON stored_clap.key = md5(caption)
        {f"LEFT JOIN stored_clap_score ON stored_clap_score.key = {SCORE_KEY}" if scored else ""}
        WHERE {{part}} GROUP BY position""",
        records,
        "position",
    )


def settle(run: Run) -> None:
    """Make `settled`: the judged records, with where their results lie and the verdicts that needed those."""
    records = run.db.value("SELECT count(*) FROM judged")
    columns, faults, joins = [], [], []
    for stage in run.reading("token file", "audio", "training audio", "audio to score"):
        table = f"stored_{stage.name}"
        columns.append(f"{place(table)} AS {stage.name}_at")
        columns += [f"{table}.frames AS {stage.name}_frames"] if "frames" in stage.schema.names else []
        faults.append(f"CASE WHEN {AUDIO_NEEDS[stage.reads][1]} THEN {stage_fault(table)} END")
        joins.append(f"LEFT JOIN {table} ON {table}.key = content")
    if "clap" in run.indexes:
        _caption_results(run, records)
        columns += ["coalesce(places, []) AS clap_at", "coalesce(caption_results.tokens, []) AS text_tokens"]
        columns += ["coalesce(scores, []) AS clap_score"] if "clap_score" in run.indexes else []
        faults.append("caption_results.fault")
        joins.append("LEFT JOIN caption_results USING (position)")
    two_splits = fault(
        "CASE WHEN split <> first_split THEN 'malformed_row' END", "'an earlier row puts this clip in ' || first_split"
    )
    run.db.create(
        "settled",
        f"""
        SELECT * EXCLUDE (first_split) REPLACE (
            coalesce(verdict, {two_splits}, {filtered(run, "clap", "role = 'clip' AND verdict IS NULL")}) AS verdict)
        FROM (
            SELECT {", ".join([f"judged.* REPLACE (coalesce({', '.join(['verdict', *faults])}) AS verdict)", *columns])}
            FROM judged {" ".join(joins)}
        ) LEFT JOIN (
            SELECT id, arg_min(split, position) AS first_split FROM judged
            WHERE role = 'clip' AND split IS NOT NULL GROUP BY id HAVING min(split) <> max(split)
        ) USING (id)""",
    )
    _merge_clips(run, records)
    settle_duplicates(run)


def _merge_clips(run: Run, records: int) -> None:
    """Rows of one clip merge: their captions in order, and all else from the first."""
    known = {name for name, *_ in run.db.rows("DESCRIBE settled")}
    per_caption = [name for name in ("captions", "text_tokens", "clap_score", "clap_at") if name in known]
    per_clip = [name for name in ("mel_at", "codec_at", "clap_audio_at") if name in known]
    accepted = "FROM settled WHERE role = 'clip' AND verdict IS NULL"
    run.db.create("repeated", f"SELECT id {accepted} GROUP BY id HAVING count(*) > 1")
    run.db.create_in_parts(
        "merged",
        f"""
        SELECT id, min(position) AS position, arg_min(split, position) AS split,
            {", ".join(f"flatten(list({name} ORDER BY position)) AS {name}" for name in per_caption)}
        {accepted} AND id IN (FROM repeated) AND {{part}} GROUP BY id""",
        records if run.db.value("SELECT count(*) FROM repeated") else 0,
        "id",
    )
    run.db.define("split_of", partial(split_of, splits=run.recipe.splits), pa.string())
    run.db.create(
        "clips",
        f"""
        SELECT first.position, id, source, row, audio AS name, path AS audio, cell, start_s, end_s, speaker,
            group_name AS "group", coalesce(merged.split, first.split, split_of(coalesce(group_name, digest))) AS split,
            extras, content, {", ".join([*FACTS, *per_clip])},
            {", ".join(f"coalesce(merged.{name}, first.{name}) AS {name}" for name in per_caption)}
        FROM ({accepted}) AS first LEFT JOIN merged USING (id)
        WHERE coalesce(merged.position = first.position, true)""",
    )


def write_ledger(run: Run) -> None:
    """Make `ledger`: each row once, with its verdict, and a signature by which the gates know it next time."""
    signature = "md5(to_json([source, audio, content, if(verdict.broken, verdict.reason, '')] || captions))"
    run.db.create(
        "ledger",
        f"""
        SELECT position, source, row, audio, verdict.reason, verdict.detail, verdict.broken, {signature} AS signature
        FROM settled WHERE role = 'clip'
        UNION ALL
        SELECT position, source, row, audio, fate.reason, fate.detail, fate.broken, signature FROM (
            SELECT min(position) AS position, source, row, any_value(fate) AS fate,
                arg_min(audio, (verdict IS NULL, position)) AS audio,
                md5(min({signature}) || max({signature})) AS signature
            FROM settled JOIN fates USING (position) WHERE role <> 'clip' GROUP BY source, row
        )""",
    )
