"""Folder trees, pipe lists, spans and patterns are read rightly, and `init` and `peek` recognise each."""

import json
import unicodedata

import numpy as np
import pytest
from typer.testing import CliRunner

import audiotok
from audiotok import AudiotokError
from audiotok.cli import app
from audiotok.pipeline.recipe import load_recipe
from tests.support.corpus import computed, heard, plan, read, sound
from tests.support.file_contents import samples, tar, zipped
from tests.support.manifests import CUT

ONE, TWO = "The kettle is on.", "Rain fell all night."

# Each with its files, what it is read as, and each clip's caption, speaker and split.
TREES = {
    "LibriSpeech": (
        {"dev-clean/7/2/7-2-0.flac": "", "dev-clean/7/2/7-2.trans.txt": f"7-2-0 {ONE}\n", "SPEAKERS.TXT": ""}
        | {"train-clean-100/8/3/8-3-0.flac": "", "train-clean-100/8/3/8-3.trans.txt": f"8-3-0 {TWO}\n"},
        [(ONE, "7", "dev"), (TWO, "8", "train")],
    ),
    "LibriTTS": (
        {"7/2/7_2_0_1.wav": "", "7/2/7_2_0_1.normalized.txt": ONE, "7/2/7_2_0_1.original.txt": "raw"},
        [(ONE, "7", None)],
    ),
    "MLS": ({"test/audio/7/2/7_2_0.opus": "", "test/transcripts.txt": f"7_2_0\t{ONE}\r\n"}, [(ONE, "7", "test")]),
    "VCTK": (
        {"txt/p7/p7_001.txt": ONE + "\n", **{f"wav48_silence_trimmed/p7/p7_001_mic{at}.flac": "" for at in (1, 2)}},
        [(ONE, "p7", None)] * 2,
    ),
    ".lab files": (
        {"anna/a.wav": "", "anna/a.lab": ONE, "wavs/b.wav": "", "wavs/b.LAB": TWO},
        [(ONE, "anna", None), (TWO, None, None)],
    ),
    ".txt files": (
        {"train/a.wav": "", "train/a.txt": ONE, "tram/b.wav": "", "tram/b.txt": TWO},
        [(ONE, None, None), (TWO, None, None)],
    ),
}
TABLES = {
    "the tables' paths": (
        {"train/metadata.csv": f"file_name,text\na.wav,{ONE}", "test/metadata.csv": f"file_name,text\na.wav,{TWO}"},
        [(TWO, None, "test"), (ONE, None, "train")],
    ),
    "WebDataset": (
        {"EN/a.tar": tar(samples("x")), "ZH/a.tar": tar(samples("y"))},
        [("x", None, None), ("y", None, None)],
    ),
    "Kaldi": ({"wav.scp": "a a.wav", "text": f"a {ONE}", "utt2spk": "a 7"}, [(ONE, "7", None)]),
    "Lhotse": ({"ami_cuts_train.jsonl": json.dumps(CUT)}, [(ONE, "7", None)]),
    "pipe list": ({"train.list": f"a.wav|7|EN|{ONE}"}, [(ONE, "7", None)]),
    "a table": ({"a.zip": zipped({"set/clips.csv": f"path,text\na.wav,{ONE}", "set/a.wav": ""})}, [(ONE, None, None)]),
}


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def roles(records):
    return [it.reason or (*it.captions, it.speaker, it.split) for it in records]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", TREES)
def test_tree_needs_no_settings(tmp_path, name, packed):
    files, expected = TREES[name]
    lay_out(tmp_path, {"a.zip": zipped(files)} if packed else files)
    reader, records = read(audio=tmp_path / "a.zip" if packed else tmp_path)
    assert (roles(records), reader.warnings, reader.read_warnings) == (expected, [], [])


@pytest.mark.parametrize("name", TREES | TABLES)
def test_init_and_peek_recognise_it_and_say_so(tmp_path, name):
    files, expected = (TREES | TABLES)[name]
    folder = lay_out(tmp_path / "set [1]", files)
    peeked = CliRunner().invoke(app, ["peek", str(folder)], catch_exceptions=False)
    rows = map(json.loads, peeked.stdout.splitlines())
    assert [(*it["captions"], it.get("speaker"), it.get("split")) for it in rows] == expected
    written = CliRunner().invoke(app, ["init", str(folder), "--to", str(tmp_path / "r.yaml")], catch_exceptions=False)
    assert name in peeked.stderr.splitlines()[0] == written.stderr.splitlines()[0]
    assert roles(read(**load_recipe(tmp_path / "r.yaml").sources[0].model_dump())[1]) == expected


def test_transcripts_that_match_no_clip_are_warned_of_every_night(corpus):
    corpus.clip("in/7/7-2-0.wav")
    lay_out(corpus.root / "in", {"7/7-2.trans.txt": "7-2-0 a\n7-2-1 b\n", "lost.lab": "c", "README.txt": ""})
    for _ in range(2):
        [file, line] = corpus.run(sources={"audio": "in"}, stages={})["warnings"]
        assert ("no clip: 1, such as" in file, "lost.lab" in file, "no clip: 1, such as 7-2-1" in line) == (True,) * 3


def test_transcript_in_another_encoding_costs_its_own_clip(tmp_path):
    lay_out(tmp_path, {"a.wav": "", "a.txt": ONE, "b.wav": "", "b.txt": b"caff\xe8"})
    assert roles(records := read(audio=tmp_path)[1]) == [(ONE, None, None), "malformed_row"]
    assert "`encoding`" in records[1].detail


@pytest.mark.parametrize(
    ("lines", "speakers"),
    [
        (["a|{}", "b|{}"], [None] * 2),
        (["a|Raw {0}|{0}", "b|{}|"], [None] * 2),
        (["a|{}|anna", "b|{}|ben"], ["anna", "ben"]),
        (["a|Anna Lee|{}", "b|Anna Lee|{}"], ["Anna Lee"] * 2),
        (["wavs/a.wav|{}|0", "wavs/b.wav|{}|1"], ["0", "1"]),
        (["wavs/a.wav|0|{}", "wavs/b.wav|1|{}"], ["0", "1"]),
        (["wavs/a.wav|anna|EN|{}", "wavs/b.wav|ben|ZH|{}"], ["anna", "ben"]),
        (["wavs/a.wav|{}|anna|other|3.5", "wavs/b.wav|{}|ben|other|2.5"], ["anna", "ben"]),
        (["wavs/a.wav|{}|3.5", "wavs/b.wav|{}|2.5"], [None] * 2),
        (["audio_file|text|speaker_name", "wavs/a.wav|{}|anna", "wavs/b.wav|{}|anna"], ["anna"] * 2),
        (["anna|wavs/a.wav |{}", "ben|wavs/b.wav |{}"], ["anna", "ben"]),
        (["{}|wavs/a.wav", "{}|wavs/b.wav"], [None] * 2),
        (["wavs/a.wav\t{}\tanna", "wavs/b.wav\t{}\tben"], ["anna", "ben"]),
        (["id|speaker|text", "a|0|{}", "b|1|{}"], ["0", "1"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["list.txt", "filelists/train.txt"])
def test_pipe_list_in_every_order(tmp_path, lines, speakers, name):
    *header, first, second = lines
    lay_out(tmp_path, {name: "\n".join([*header, first.format(ONE), second.format(TWO)]), "wavs/a.wav": ""})
    records = read(table=tmp_path / name, audio=tmp_path if header and "/" in name else None)[1]
    assert roles(records) == [(ONE, speakers[0], None), (TWO, speakers[1], None)]
    assert records[0].uri.strip() == f"{tmp_path}/wavs/a.wav"


@pytest.mark.parametrize(
    "content",
    [
        "a.wav|yes|anna\nb.wav|no|ben",
        f"a.wav|{ONE}|Der Kessel kocht schon.",
        "a.wav|7|0",
        "a.wav|7|anna",
        "a.wav|yes|Anna Lee\nb.wav|no|Anna Lee",
    ],
)
def test_pipe_list_whose_text_is_in_doubt_asks(tmp_path, content):
    lay_out(tmp_path, {"a.txt": content})
    with pytest.raises(AudiotokError, match=r"not plain which column is the text .*columns: \{text: column_3"):
        read(table=tmp_path / "a.txt")
    [record, *_] = read(table=tmp_path / "a.txt", columns={"text": "column_2", "speaker": "column_3"})[1]
    assert [record.audio, *record.captions, record.speaker] == content.split("\n")[0].split("|")


def test_pipe_list_s_quotes_bars_and_folder(tmp_path):
    lay_out(
        tmp_path,
        {
            "a.csv": 'a|"Whole."\nb|"She said ""no"" | twice."\nc|Rain fell | all night.\nd|"Two\nlines"',
            "wav/a.wav": "",
        },
    )
    records = read(table=tmp_path / "a.csv")[1]
    assert [it.reason or it.captions[0] for it in records] == [
        '"Whole."',
        'She said "no" | twice.',
        *["malformed_row"] * 3,
    ]
    assert (records[0].audio, records[0].uri) == ("wav/a.wav", f"{tmp_path}/wav/a.wav")


@pytest.mark.parametrize(
    ("content", "spans", "warning"),
    [
        ("path,a,b\nx,0,1.5\nx,1.5,2.5", [(0, 1.5), (1.5, 2.5)], "took a and b"),
        ("path,t0,t1\nx,0,2\nx,1,3", [(None, None)] * 2, "t0, t1 may be times"),
        ("path,start\nx,0\nx,1", [(None, None)] * 2, "start may be times"),
        ("path,number,worker\nx,1,101\nx,2,102", [(None, None)] * 2, None),
    ],
)
def test_times_under_unknown_names_are_warned_of(tmp_path, content, spans, warning):
    reader, records = read(table=lay_out(tmp_path, {"a.csv": content}) / "a.csv")
    assert [(it.start_s, it.end_s) for it in records] == spans
    assert [warning in it for it in reader.warnings] == [True] * bool(warning)
    assert not read(table=tmp_path / "a.csv", spans=False)[0].warnings


@pytest.mark.parametrize(
    ("cells", "channels"),
    [
        (["0", "1"], [0, 1]),
        (["0.0", ""], [0, None]),
        (["1", "2"], [0, 1]),
        (["A", "right"], [0, 1]),
        (["BBC", "4"], [None, None]),
    ],
)
def test_channel_column(tmp_path, cells, channels):
    lay_out(tmp_path, {"a.csv": "path,channel\nx,{}\nx,{}".format(*cells)})
    assert [it.channel for it in read(table=tmp_path / "a.csv")[1]] == channels


@pytest.mark.slow
def test_spans_in_any_unit_and_of_one_channel_are_the_same_sound(corpus):
    call = np.stack([sound("agent", 2, 8000), sound("caller", 2, 8000)], 1)
    corpus.clip("call.wav", samples=call, rate=8000, subtype="FLOAT")
    corpus.clip("mono.wav", 2, rate=8000)

    def table(a_second, channels=(0, 1, 2)):
        rows = [[name, a_second // 2, a_second, at] for name in ("call.wav", "mono.wav") for at in channels]
        corpus.table("clips.csv", "path,start,end,channel", rows)

    table(8000)
    summary = corpus.run(sources={"table": "clips.csv", "time_unit": "samples"})
    assert (computed(summary), summary["reasons"]) == ({"codec": 3}, {"bad_channel": 1})
    for clip, channel in zip(corpus.data(), (0, 1), strict=False):
        assert np.array_equal(heard(clip, channel), call[4000:8000, channel])
        assert clip["peak"] == np.abs(call[4000:8000, channel]).max()
    table(1000)
    assert computed(plan(corpus.recipe(sources={"table": "clips.csv", "time_unit": "milliseconds"}))) == {"codec": 0}
    for a_second, unit in ((1000, "milliseconds"), (8000, "samples")):
        table(a_second)
        with pytest.raises(AudiotokError, match=f"set `time_unit: {unit}`"):
            corpus.run()


@pytest.mark.parametrize(
    ("cell", "channel"),
    [
        ("0000000005000", None),
        ("0000000001000", None),
        ("0000000000999", 999),
        pytest.param("0" * 5000 + "1", 1, id="5000-zeros"),
        pytest.param("9" * 5000, None, id="5000-nines"),
    ],
)
def test_channel_limit_applies_to_the_whole_number_however_it_is_padded(tmp_path, cell, channel):
    table = f"path,text,channel\na.wav,first,0\na.wav,second,{cell}"
    lay_out(tmp_path, {"a.wav": "", "a.csv": table})
    _, record = read(table=tmp_path / "a.csv", columns={"channel": "channel"})[1]
    assert (record.channel, record.reason) == (channel, "malformed_row" if channel is None else None)


def test_pattern_gives_columns_and_never_guesses(tmp_path):
    lay_out(tmp_path, dict.fromkeys(["en/7_theo_0.wav", "en/7_van_dam_1.wav", "en/other.wav"], ""))
    records = read(audio=tmp_path, pattern="{lang}/{text}_{speaker}_{take}.wav")[1]
    assert roles(records) == [("7", "theo", None), "malformed_row", "malformed_row"]
    assert json.loads(records[0].extras) == {"lang": "en", "speaker": "theo", "take": "0"}
    assert "text could be '7' or '7_van'" in records[1].detail
    lay_out(tmp_path, {"a.csv": "path,text\nen/7_theo_0.wav,seven"})
    assert roles(read(table=tmp_path / "a.csv", pattern="*_{speaker}_*")[1]) == [("seven", "theo", None)]


def test_held_out_wins_over_every_other_split(corpus):
    for name in ("1_theo", "2_theo", "1_anna", "2_anna", "3_ben"):
        corpus.clip(f"train/{name}.wav", 0.9 if name == "3_ben" else 0.2)
    corpus.table("clips.csv", "path,text,split", [[corpus.clip("a.wav", 0.2).name, "t", "dev"]])
    sources = [{"audio": "train", "pattern": "{text}_{speaker}.wav", "split": "train"}, {"table": "clips.csv"}]
    held_out = {"test": {"speaker": ["theo"]}, "long": {"seconds": {"min": 0.5}}, "none": {"speaker": "zed"}}
    summary = corpus.run(sources=sources, held_out=held_out, stages={})
    assert [clip["split"] for clip in corpus.data()] == ["train", "test", "train", "test", "long", "dev"]
    assert (summary["warnings"], len(corpus.data(split="none"))) == (["These splits came out empty: none."], 0)
    with pytest.raises(AudiotokError, match=r"held_out\.test: no source has a column 'speakr'"):
        audiotok.plan(corpus.recipe(sources=sources, held_out={"test": {"speakr": "theo"}}))


@pytest.mark.parametrize(("audio_form", "text_form"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize(
    ("audio", "text"),
    [("café.wav", "café.txt"), ("é/a.wav", "é/a.lab"), ("wav48/zoé/zoé_1.wav", "txt/zoé/zoé_1.txt")],
)
def test_transcript_is_found_whichever_way_its_accents_are_encoded(corpus, audio, text, audio_form, text_form):
    corpus.clip(unicodedata.normalize(audio_form, audio))
    transcript = corpus.root / unicodedata.normalize(text_form, text)
    transcript.parent.mkdir(parents=True, exist_ok=True)
    transcript.write_text("one")
    reader, [record] = read(audio=corpus.root)
    assert (record.captions, reader.warnings) == (["one"], [])
