"""`select` takes a part of a version, for `open_dataset` and for any export of clips."""

import gzip
import json
from collections import Counter

import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.outputs.exports.export_version import format_export_line
from tests.support.corpus import DMEL, Corpus, computed, contents, succeed
from tests.support.vocabularies import save_small_tokenizer

CLIP_MINUTES = 0.5 / 60
BEST_THREE = {"best_by": "rating", "max_minutes": 3.5 * CLIP_MINUTES}


def twelve_clips(corpus):
    """Write clips 0 to 11, each rated with its number, and return the recipe's keys. The last four are calls."""
    speakers = ("ann", "bob", "cy")
    rows = [[corpus.clip(f"{number}.wav").name, number, speakers[number % 3], number] for number in range(12)]
    corpus.table("books.csv", "file_name,text,speaker,rating", rows[:8])
    corpus.table("calls.csv", "file_name,text,speaker,rating", rows[8:])
    return {"sources": [{"table": "books.csv"}, {"table": "calls.csv"}], "splits": {"train": 0.5, "val": 0.5}}


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("rated"))
    corpus.run(**twelve_clips(corpus))
    return corpus


def ratings(clips):
    return sorted(int(clip["rating"]) for clip in clips)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"where": {"speaker": ["ann"], "rating": {"min": 1}}}, [3, 6, 9]),
        (BEST_THREE, [9, 10, 11]),
        (BEST_THREE | {"better": "lower"}, [0, 1, 2]),
        (BEST_THREE | {"where": {"source": "books"}}, [5, 6, 7]),
        ({"best_by": "rating", "max_minutes_per": {"speaker": 2 * CLIP_MINUTES}}, [6, 7, 8, 9, 10, 11]),
        (
            {"best_by": "rating", "max_minutes_per": {"source": {"books": 3 * CLIP_MINUTES, "calls": CLIP_MINUTES}}},
            [5, 6, 7, 11],
        ),
        ({"best_by": "rating", "max_minutes_per": {"source": {"books": 0}}}, [8, 9, 10, 11]),
        (BEST_THREE | {"max_minutes_per": {"source": {"calls": CLIP_MINUTES}}}, [6, 7, 11]),
    ],
)
def test_selection_takes_these_clips_and_counts_the_rest(rated, select, expected):
    data = rated.data(select=select)
    assert ratings(data) == expected
    assert sum(data.left_out.values()) == 12 - len(expected)
    assert data.splits == Counter(clip["split"] for clip in data)
    parts = [clip for split in ("train", "val") for clip in rated.data(select=select, split=split)]
    assert ratings(parts) == expected


def test_without_a_score_more_minutes_give_the_same_clips_and_more(rated):
    fewer, again, more = (ratings(rated.data(select={"max_minutes": count * CLIP_MINUTES})) for count in (4, 4, 7))
    assert (len(fewer), len(more)) == (4, 7)
    assert fewer == again != [0, 1, 2, 3]
    assert set(fewer) < set(more)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"best_by": "rating"}, "goes with `max_minutes`"),
        ({"max_minute": 5}, "max_minute"),
        ({"max_minutes": -1}, "greater than 0"),
        ({"best_by": "dnsmos", "max_minutes": 1}, "no column 'dnsmos'"),
        ({"best_by": "speaker", "max_minutes": 1}, "no clip has a number"),
        ({}, "give `where`"),
    ],
)
def test_selection_that_cannot_work_is_refused(rated, select, message):
    with pytest.raises(AudiotokError, match=message):
        rated.data(select=select)


def test_cap_on_a_value_that_no_clip_has_is_a_warning(rated):
    with pytest.warns(UserWarning, match="no clip has the source 'cals'"):
        assert len(rated.data(select={"max_minutes_per": {"source": {"cals": 1}}})) == 12


@pytest.mark.slow
def test_every_export_of_clips_equals_that_of_a_corpus_with_only_those_clips(corpus):
    keys = twelve_clips(corpus) | {"stages": DMEL | {"mel": {"x_res": 8}}}
    options = {"lm": {"tokenizer": save_small_tokenizer(corpus.root / "words")}}
    formats = ("jsonl", "parquet", "npy", "audio", "lm")

    def exports(folder, **more):
        return [{"format": name, "to": f"{folder}/{name}", **options.get(name, {}), **more} for name in formats]

    corpus.run(**keys)
    summary = corpus.run(**keys, exports=exports("selected", select=BEST_THREE))
    assert not summary["changed"]
    assert not any(computed(summary).values())
    assert all("9 by select.max_minutes" in format_export_line(export) for export in summary["exports"])
    again = corpus.run(**keys, exports=exports("selected", select=BEST_THREE))
    assert not any(export["written"] for export in again["exports"])

    corpus.run(**keys, exports=exports("filtered"), filters={"where": {"rating": {"min": 9}}}, gates={"max_shrink": 1})
    selected, filtered = (
        {
            name: content
            for name, content in contents(corpus.root / folder).items()
            if not name.endswith(("layout.json", "README.md")) and ".audiotok-" not in name
        }
        for folder in ("selected", "filtered")
    )
    assert {name.partition("/")[0] for name in selected} == set(formats)
    assert selected == filtered


def test_command_takes_a_selection_and_another_one_replaces_the_export(rated, tmp_path):
    for select, expected in (("{where: {speaker: ann}}", [0, 3, 6, 9]), ("{where: {rating: {min: 11}}}", [11])):
        succeed("export", rated.store, "--format", "jsonl", "--to", tmp_path / "out", "--option", f"select={select}")
        lines = [
            line for path in tmp_path.rglob("*.jsonl.gz") for line in gzip.decompress(path.read_bytes()).splitlines()
        ]
        assert sorted(int(json.loads(line)["text"]) for line in lines) == expected


@pytest.mark.parametrize(
    ("export", "message"),
    [
        ({"format": "report", "select": BEST_THREE}, "for an export of clips"),
        ({"format": "jsonl", "select": {"where": {"ratng": 1}}}, "no column 'ratng'"),
    ],
)
def test_bad_selection_in_a_recipe_is_refused_before_any_work(corpus, export, message):
    with pytest.raises(AudiotokError, match=message):
        corpus.run(**twelve_clips(corpus), stages=DMEL, exports=[export | {"to": "out"}])
    with pytest.raises(AudiotokError):
        audiotok.open_dataset(corpus.store)


def test_export_that_would_have_no_clip_says_why(corpus):
    export = {"format": "jsonl", "to": "out", "select": {"where": {"speaker": "dee"}}}
    with pytest.raises(AudiotokError, match=r"leaves out 12 by select\.where"):
        corpus.run(**twelve_clips(corpus), exports=[export])
