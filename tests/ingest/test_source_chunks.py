"""A source is read and cached in pieces, so that an edit costs little."""

import json
import random
from dataclasses import astuple

import pytest

from audiotok.ingest import line_blocks, record_cache
from audiotok.ingest.open_sources import open_reader
from audiotok.recipe.source_settings import Source
from tests.support.corpus import run, whole


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(line_blocks, "MIN_BLOCK_ITEMS", 2)
    monkeypatch.setattr(line_blocks, "BOUNDARY_INTERVAL", 3)


@pytest.fixture
def rows_parsed(monkeypatch):
    counts, write = [], record_cache.write_records
    monkeypatch.setattr(
        record_cache, "write_records", lambda it, *rest: write(it, *rest) or counts.append(it.rows_read)
    )
    return counts


@pytest.mark.parametrize("seed", range(20))
def test_blocks_give_the_rows_of_the_whole_table(tmp_path, small_blocks, seed):
    rng = random.Random(seed)
    cells = ["plain", '"a, b"', '"two\nlines"', '"open', 'shut"', 'a"b', "", '"x""\n\n""y"', "a,b", "bare\nbreak"]
    lines = [f"{rng.choice([at, f'{at}.wav'])},{rng.choice(cells)},{rng.choice(cells)}\n" for at in range(80)]
    (tmp_path / "a.csv").write_text("path,note,text\n" + "".join(lines))
    reader = open_reader("a", Source(table=str(tmp_path / "a.csv")))
    by_block = [list(map(astuple, block.records())) for block in reader.chunks()[0].blocks()]
    assert len(by_block) > 3
    assert [record for block in by_block for record in block] == list(map(astuple, reader.records()))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "folder"])
@pytest.mark.slow
def test_row_added_in_the_middle_has_only_its_own_block_read(corpus, small_blocks, rows_parsed, kind):
    def sources(numbers):
        names = [f"clips/{at:02d}.wav" for at in numbers]
        for name in (name for name in names if not (corpus.root / name).exists()):
            corpus.clip(name, 0.05)
        corpus.table("a.csv", "path,text", [[name, "words"] for name in names])
        (corpus.root / "a.jsonl").write_text("".join(json.dumps({"path": name}) + "\n" for name in names))
        return {"audio": "clips"} if kind == "folder" else {"table": f"a.{kind}"}

    corpus.run(sources=sources(at for at in range(60) if at != 30), stages={})
    assert sum(rows_parsed) == 59
    rows_parsed.clear()
    keys = {"sources": sources(range(60)), "stages": {}}
    assert corpus.run(**keys)["clips"] == 60
    assert 0 < sum(rows_parsed) < 30
    rows_parsed.clear()
    assert not corpus.run(**keys)["changed"]
    assert not rows_parsed
    run(corpus.recipe(**keys, store="clean"))
    assert whole(corpus.store) == whole(corpus.root / "clean")
    assert [clip["row"] for clip in corpus.data()] == list(range(1, 61))
