"""A column's name means the same in filters, in conditions and in the reader."""

import pyarrow.parquet as pq
import pytest

from audiotok import AudiotokError
from tests.support.corpus import spoken

SIZE = """
import functools, audiotok

@audiotok.register_stage("size")
def size(samples):
    return {"samples": len(samples), "first": samples[:2]}
"""
BIG_IDS = [1234567890123456789, 1234567890123456790, 1234567890123456791]


def run_filter(corpus, code, setting=True, **keys):
    (corpus.root / "own.py").write_text(f"{SIZE}\n{code}\naudiotok.register_filter('own')(check)\n")
    return corpus.run(plugins="own.py", stages={"size": {}}, filters={"own": setting}, **keys)


def names(corpus):
    return [clip["name"] for clip in corpus.data()]


@pytest.mark.parametrize(
    ("before", "column", "setting"),
    [
        ("COLUMN = 'samples'", "COLUMN", True),
        ("COLUMNS = {'size': ['samples']}", "COLUMNS['size'][0]", True),
        ("def column(name='samples'): return name", "column()", True),
        ("class Names: size = 'samples'", "Names.size", True),
        ("column = functools.partial(str, 'samples')", "column()", True),
        ("", "setting['column']", {"column": "samples"}),
    ],
)
@pytest.mark.slow
def test_filter_gets_a_stage_s_column_that_it_names_through_a_constant(corpus, before, column, setting):
    corpus.captioned(3)
    check = f"def check(clip, setting): return 'long' if (clip.get({column}) or 0) > 5000 else None"
    run_filter(corpus, f"{before}\n{check}", setting)
    assert names(corpus) == ["0.wav"]


@pytest.mark.parametrize(
    ("read", "advice"),
    [
        ("clip.get(NAME[::-1])", r"reads=\['samples'\]"),
        ("NAME[::-1] in clip", "reads="),
        ("clip[NAME[::-1]]", "reads="),
        ("clip.get('first')", "no arrays"),
    ],
)
def test_filter_that_reads_a_column_that_it_was_not_given_fails(corpus, read, advice):
    corpus.captioned(1)
    with pytest.raises(AudiotokError, match=f"The filter own read .*, which it was not given.*{advice}"):
        run_filter(corpus, f"NAME = 'selpmas'\ndef check(clip, _): {read}")


def test_filter_that_reads_a_column_that_nothing_has_is_a_warning(corpus):
    corpus.captioned(1)
    [warning] = run_filter(corpus, "def check(clip, _): return clip.get('smaples')")["warnings"]
    assert "own read 'smaples', which no table has" in warning


def test_filter_gets_the_stage_s_column_for_the_source_whose_table_lacks_it(corpus):
    corpus.captioned(2)
    corpus.table("rated.csv", "file_name,text,samples", [["0.wav", "a", 9000], ["1.wav", "b", 1]])
    check = "def check(clip, _): return 'long' if float(clip.get('samples') or 0) > 5000 else None"
    run_filter(corpus, check, sources=[{"table": "clips.csv"}, {"table": "rated.csv"}])
    assert [clip["id"] for clip in corpus.data()] == ["clips/0.wav", "rated/1.wav"]


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.slow
def test_plug_in_that_replaces_a_built_in_filter_does_so_for_its_own_recipe_alone(corpus, monkeypatch, is_imported):
    corpus.captioned(3)
    code = "import audiotok\naudiotok.register_filter('max_seconds', float)(lambda clip, most: None)\n"
    (corpus.root / "lenient.py").write_text(code)
    (corpus.root / "own.py").write_text("import lenient" if is_imported else code)
    monkeypatch.syspath_prepend(corpus.root)
    kept = [corpus.run(filters={"max_seconds": 0.31}, plugins=own)["clips"] for own in (["own.py"], []) * 2]
    assert kept == [3, 1, 3, 1]


def test_stage_of_one_recipe_s_plug_in_is_unknown_to_the_next(corpus):
    corpus.captioned(1)
    run_filter(corpus, "def check(clip, _): return None")
    for keys in ({"stages": {"size": {}}}, {"filters": {"own": True}}):
        with pytest.raises(AudiotokError, match="unknown key"):
            corpus.run(**keys)


@pytest.mark.parametrize("cut_by", [{"cut": True}, {"window_seconds": 5}])
@pytest.mark.slow
def test_condition_on_id_takes_a_cut_clip_s_or_its_recording_s(corpus, cut_by):
    for name in "ab":
        corpus.clip(f"raw/{name}.wav", samples=spoken(4, 3, 3, name=name))

    def kept(**keys):
        summary = corpus.run(sources=[{"audio": "raw", **cut_by}], stages={}, **keys)
        return [clip["id"] for clip in corpus.data(split="train")], summary["warnings"]

    ids, _ = kept()
    assert len(ids) == 4
    assert kept(filters={"where": {"id": ids[1]}}) == ([ids[1]], [])
    assert kept(filters={"where": {"id": {"none_of": [ids[0], "raw/b.wav"]}}}) == ([ids[1]], [])
    assert kept(held_out={"test": {"id": ["raw/a.wav", ids[2]]}}) == ([ids[3]], [])
    assert "match no row: 1, such as b.wav" in kept(filters={"where": {"id": {"none_of": "b.wav"}}})[1][0]


@pytest.mark.parametrize(
    "condition", [BIG_IDS[1], {"none_of": BIG_IDS[::2]}, {"min": BIG_IDS[1], "max": BIG_IDS[1]}, str(BIG_IDS[1])]
)
@pytest.mark.slow
def test_conditions_tell_ids_of_19_digits_apart(corpus, condition):
    corpus.table(
        "clips.csv", "file_name,text,speaker", [[name, "a", BIG_IDS[int(name[0])]] for name in corpus.captioned(3)]
    )
    corpus.run(held_out={"test": {"speaker": condition}})
    assert [clip["name"] for clip in corpus.data(split="test")] == ["1.wav"]
    corpus.run(filters={"where": {"speaker": condition}})
    assert names(corpus) == ["1.wav"]


@pytest.fixture
def clashing(corpus):
    rows = [[name, "a", f"u{name[0]}", "other", "radio", 7, "train", name[0]] for name in corpus.captioned(2)]
    corpus.table("clips.csv", "file_name,text,id,table_id,source,samples,split,name", rows)
    (corpus.root / "own.py").write_text(SIZE)
    return corpus


def test_table_s_column_whose_name_is_taken_is_in_the_reader_and_the_export(clashing):
    held_out, exports = {"test": {"table_name": 1}}, [{"format": "parquet", "to": "out"}]
    clashing.run(plugins="own.py", stages={"size": {}}, held_out=held_out, exports=exports)
    first, second = clashing.data()
    expected = {"id": "clips/1.wav", "table_table_id": "u1", "table_id": "other", "table_split": "train"}
    expected |= {"samples": 5600, "table_samples": "7"}
    assert second.items() >= (expected | {"source": "clips", "table_source": "radio", "table_name": "1"}).items()
    assert "table_split" not in first
    assert pq.read_table(clashing.root / "out/test-00000.parquet").to_pylist()[0].items() >= expected.items()
    assert clashing.data(columns=["table_source", "source"])[0] == {"table_source": "radio", "source": "clips"}


@pytest.mark.parametrize(
    ("where", "warns"),
    [({"id": "u1"}, True), ({"id": "clips/1.wav"}, True), ({"table_table_id": "u1"}, False), ({"name": 1}, True)],
)
@pytest.mark.slow
def test_condition_on_a_name_with_two_meanings_finds_the_clip_and_warns(clashing, where, warns):
    summary = clashing.run(filters={"where": where})
    assert names(clashing) == ["1.wav"]
    assert ["The reader calls the table's table_" in warning for warning in summary["warnings"]] == [True] * warns


@pytest.mark.slow
def test_condition_reads_a_table_s_id_in_capitals(corpus):
    corpus.table("clips.csv", "file_name,text,ID", [[name, "a", name[0]] for name in corpus.captioned(2)])
    for column in ("ID", "id"):
        corpus.run(filters={"where": {column: 1}})
        assert names(corpus) == ["1.wav"]
