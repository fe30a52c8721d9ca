"""Random columns, captions and splits are exported, and each export is read back by its real consumer."""

import json
import os
import random

import pytest
import transformers

from tests.support import consumers, vocabularies
from tests.support.corpus import DATA, Corpus, needs_data, run

SEEDS = 6 * int(os.environ.get("AUDIOTOK_TEST_SEEDS", "1"))
TEXTS = ["plain", '"opens a quote', 'a "b" c', "a|b", "2020-01-01", "12", "null", "naïve 日本 🎵", "a, b; c", "\\n"]
SPLITS = [["train"], ["train", "test"], ["dev-clean", "dev_clean", "train"], ["development"], ["all", "held [1]"]]
CELLS = {
    "whole": lambda rng: rng.randrange(100),
    "number": lambda rng: rng.choice([30, 30, 30, 12.5]),
    "truth": lambda rng: rng.random() < 0.5,
    "date": lambda rng: rng.choice(["2020-01-01", "2021-02-03", "unknown"]),
    "text": lambda rng: rng.choice(TEXTS),
    "mixed": lambda rng: rng.choice([1, "one", [1, 2], {"a": None}, 2**62 + 1]),
}
# A table's name for a column, and its names in the audio export and in the parquet export.
NAMES = {
    "mood": ("mood", "mood"),
    "a b.c 🎵": ("a b.c 🎵", "a b.c 🎵"),
    "id": ("table_id", "table_id"),
    "seconds": ("table_seconds", "table_seconds"),
    "label": ("table_label", "label"),
    "raw_file_name": ("raw_filename", "raw_file_name"),
}


def random_rows(corpus, rng):
    splits, most_captions = rng.choice(SPLITS), rng.choice([1, 2])
    kinds = {name: rng.choice(list(CELLS)) for name in rng.sample(list(NAMES), 4)}
    rows = []
    for split in splits:
        filled_shares = {name: rng.choice([0, 0.3, 1]) for name in (*kinds, "speaker")}
        for _ in range(rng.choice([1, 2, 7])):
            captions = rng.sample(TEXTS, rng.randint(1, most_captions))
            row = {"path": corpus.clip(f"{len(rows)}.wav", 0.1).name, "captions": captions, "split": split}
            row["speaker"] = rng.choice(["ann", "b|b"]) if rng.random() < filled_shares["speaker"] else None
            rows.append(
                row
                | {
                    name: CELLS[kind](rng) if rng.random() < filled_shares[name] else None
                    for name, kind in kinds.items()
                }
            )
    (corpus.root / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows, list(kinds)


def is_same_cell(read, given):
    """A column of mixed types becomes JSON text, and `datasets` takes a column of nothing but dates for dates."""
    if hasattr(read, "date"):
        return str(read.date()) == given
    return read == given if isinstance(read, str) == isinstance(given, str) else read == json.dumps(given)


def by_id(splits, rows, cells_of=lambda row: row):
    """Return the rows that were read for each clip, once the splits prove to part the clips as the table does."""
    found = {}
    for split in splits.values():
        for cells in map(cells_of, split):
            found.setdefault(cells["id"], []).append(cells)
    ids = [sorted({cells_of(row)["id"] for row in split}) for split in splits.values()]
    names = {row["split"] for row in rows}
    assert sorted(ids) == sorted(
        sorted(f"clips/{row['path']}" for row in rows if row["split"] == name) for name in names
    )
    return [found[f"clips/{row['path']}"] for row in rows]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.slow
def test_every_export_is_read_back_with_the_same_rows(corpus, seed):
    rows, columns = random_rows(corpus, random.Random(seed))
    tokenizer = vocabularies.save_small_tokenizer(corpus.root / "words")
    exports = [{"format": "audio", "layout": name, "to": name} for name in ("folder", "webdataset", "piper")]
    exports += [{"format": name, "to": name} for name in ("parquet", "jsonl")]
    corpus.run(
        sources=[{"table": "clips.jsonl"}], exports=[*exports, {"format": "lm", "to": "lm", "tokenizer": tokenizer}]
    )

    folder, parquet, lm = (
        by_id(consumers.load_dataset(corpus.root / name), rows) for name in ("folder", "parquet", "lm")
    )
    tars = by_id(consumers.load_dataset(corpus.root / "webdataset"), rows, lambda row: row["json"])
    decode = transformers.AutoTokenizer.from_pretrained(corpus.root / "lm/tokenizer").decode
    has_lists = any(len(row["captions"]) > 1 for row in rows)
    for row, lines, [in_tar], [in_parquet], sequences in zip(rows, folder, tars, parquet, lm, strict=True):
        assert all(is_same_cell(line["text"], caption) for line, caption in zip(lines, row["captions"], strict=True))
        assert os.path.isfile(lines[0]["audio"]["path"])
        assert (in_tar["text"] if has_lists else [in_tar["text"]]) == in_parquet["captions"] == row["captions"]
        assert lines[0]["speaker"] == in_tar["speaker"] == in_parquet["speaker"] == row["speaker"]
        assert [decode(each["input_ids"][1:]).partition("<|audio")[0] for each in sequences] == row["captions"]
        for column in columns:
            in_audio, name = NAMES[column]
            assert all(
                is_same_cell(cell, row[column]) for cell in (lines[0][in_audio], in_tar[in_audio], in_parquet[name])
            )

    has_speakers = len({row["speaker"] for row in rows}) > 1
    for split in {row["split"] for row in rows}:
        said = [(row["speaker"], caption) for row in rows if row["split"] == split for caption in row["captions"]]
        assert [
            (line.get("speaker"), line["text"]) for line in consumers.jsonl_rows(corpus.root / "jsonl" / split)
        ] == said
        read = [
            (path.is_file(), speaker, text)
            for path, speaker, text in consumers.piper_rows(corpus.root / "piper" / split)
        ]
        assert read == [(True, speaker or "clips" if has_speakers else None, text) for speaker, text in said]


@pytest.mark.parametrize("layout", ["folder", "webdataset"])
@pytest.mark.slow
def test_stage_s_column_never_replaces_the_caption_the_audio_or_the_span(corpus, layout):
    corpus.captioned(2)
    columns = {"text": "x", "caption": "y", "onset": 0.1, "duration": 0.1, "file_name": "z", "transcript": "t"}
    (corpus.root / "own.py").write_text(f"import audiotok\naudiotok.register_stage('own')(lambda samples: {columns})")
    corpus.run(plugins="own.py", stages={"own": {}}, exports=[{"format": "audio", "layout": layout, "to": "out"}])
    (again := Corpus(corpus.root / "again")).root.mkdir()
    again.run(sources=[{"table": corpus.root / "out" / ("*.tar" if layout == "webdataset" else "*/metadata.jsonl")}])
    for before, after in zip(corpus.data(), again.data(), strict=True):
        assert (after["captions"], after["seconds"]) == (before["captions"], before["seconds"])
        assert (after["stage_text"], after["stage_onset"], after["transcript"]) == ("x", 0.1, "t")


def test_card_of_the_user_s_own_stays_and_is_a_warning_where_ours_is_needed(corpus):
    corpus.table("clips.csv", "path,text,split", [[name, "a", f"dev-{name[0]}"] for name in corpus.captioned(2)])
    (corpus.root / "out").mkdir()
    (corpus.root / "out/README.md").write_text("mine")
    [warning] = corpus.run(exports=[{"format": "audio", "to": "out"}])["warnings"]
    assert ("README.md of yours" in warning, (corpus.root / "out/README.md").read_text()) == (True, "mine")


@needs_data
def test_real_cases_give_what_they_expect(corpus):
    def exported(case, layout):
        source = {"table": DATA / "cases-speech" / f"export-{case}" / "clips.jsonl"}
        export = {"format": "audio", "layout": layout, "to": f"{case}/{layout}"}
        return run(corpus.recipe(store=f"stores/{case}", sources=[source], stages={}, exports=[export]))[
            "warnings"
        ], corpus.root / case / layout

    splits = consumers.load_dataset(exported("null-column", "folder")[1])
    accents = {name: [row["accent"] for row in rows] for name, rows in splits.items()}
    assert accents == {"train": ["north", "north", None], "test": [None]}
    rows = consumers.load_dataset(exported("number-types", "webdataset")[1])["train"]
    assert [row["json"]["snr"] for row in rows[-2:]] == [12.5, 12.5]
    rows = consumers.load_dataset(exported("two-captions", "webdataset")[1])["train"]
    assert [row["json"]["text"] for row in rows[-2:]] == [["line 5"], ["line 6", "another line"]]
    assert "layout: piper" in exported("piper", "ljspeech")[0][-1]
    rows = consumers.piper_rows(exported("piper", "piper")[1] / "train")
    assert [row[1:] for row in rows[::3]] == [("a", '"Come in, she said,'), ("b", "Good night.")]
