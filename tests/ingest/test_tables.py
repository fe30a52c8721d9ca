"""Ingest reads the tables that people have, in all their formats and dialects."""

import csv
import gzip
import io
import json
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from audiotok import AudiotokError
from audiotok.errors import BadInput
from audiotok.ingest.file_locator import FileLocator
from audiotok.ingest.open_sources import open_reader
from audiotok.recipe.source_settings import Source
from tests.support.corpus import DATA, needs_data

HEADER = ["file_name", "text"]
ROWS = [["007", "NA"], [" a, b#.wav", 'She said "no"; twice'], ["é.wav", "two\nlines, here"], ["1e5", "1.10"]]


def records(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(open_reader("source", Source(table=str(path), **keys)).records())


def rows(*arguments, **keys):
    return [record.reason or [record.audio, *record.captions] for record in records(*arguments, **keys)]


def delimited(lines, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(lines)
    return text.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    book.save(file)
    return file.getvalue()


def parquet(objects):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(objects), file, row_group_size=3)
    return file.getvalue()


OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVINGS = {
    "clean.csv": delimited([HEADER, *ROWS], lineterminator="\n"),
    "windows.csv": "\ufeff" + delimited([HEADER, *ROWS], lineterminator="\n").replace("\n", "\r\n"),
    "old-mac.csv": delimited([HEADER, *ROWS], lineterminator="\n").replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "tabs.txt": delimited([HEADER, *ROWS], delimiter="\t"),
    "quoted.csv": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL).rstrip(),
    "title.csv": delimited([["Audio", ""], [], HEADER, ["", ""], *ROWS[:2], [], *ROWS[2:], ["", ""]]),
    "headers.csv": delimited([[" Text ", "FILE NAME"], *(row[::-1] for row in ROWS)]),
    "padded.csv": delimited([[*row, "", ""] for row in [HEADER, *ROWS]]),
    "indexed.csv": delimited([["", *HEADER], *([at, *row] for at, row in enumerate(ROWS))]),
    "book.xlsx": workbook([["Notes"]], [["My clips"], [], HEADER, *ROWS]),
    "list.json": "\ufeff" + json.dumps(OBJECTS, indent=1),
    "lines.json": "\r\n\r\n".join(map(json.dumps, OBJECTS)).replace('"1.10"', "1.10"),
    "table.csv.gz": gzip.compress(delimited([HEADER, *ROWS]).encode()),
    "table.jsonl.gz": gzip.compress("\n".join(map(json.dumps, OBJECTS)).encode()),
    "table.json.gz": gzip.compress(json.dumps(OBJECTS).encode()),
    "table.parquet": parquet(OBJECTS),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_every_saving_gives_the_same_rows(tmp_path, name):
    assert rows(tmp_path / name, SAVINGS[name]) == ROWS
    assert [record.row for record in records(tmp_path / name)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "file_name,caption_10,caption_2,caption_1\na.wav,x,,y", [["a.wav", "y", "x"]]),
        ("a.csv", 'path, text\na.wav, "x, y"\nb.wav, z', [["a.wav", "x, y"], ["b.wav", "z"]]),
        (
            "a.csv",
            "path,text\na.wav\nb.wav,x\nc.wav,y,z\n,w",
            ["malformed_row", ["b.wav", "x"], *["malformed_row"] * 2],
        ),
        ("a.csv", 'path,text\na.wav,"x\nb.wav,y\nc.wav,z"', [["a.wav", '"x'], ["b.wav", "y"], ["c.wav", 'z"']]),
        ("a.csv", 'path,text\na.wav,"x, y\nb.wav,"z"', ["malformed_row", ["b.wav", "z"]]),
        ("a.csv", 'path,text\na.wav,"x" he said\nb.wav,y', [["a.wav", '"x" he said'], ["b.wav", "y"]]),
        (
            "a.csv",
            'text,path\n"x\ny, z",a.wav\n"w,b.wav\n"v",c.wav',
            [["a.wav", "x\ny, z"], ["b.wav", '"w'], ["c.wav", "v"]],
        ),
        (
            "a.csv",
            'A|"x|"y\nB|z, w|\nC|v\nnothing',
            [["wavs/A.wav", '"y'], ["wavs/B.wav", "z, w"], ["wavs/C.wav", "v"], "malformed_row"],
        ),
        ("a.tsv", 'client_id\tpath\tsentence\nc\ta.mp3\t"x\nc\tb.mp3\t"y"', [["a.mp3", '"x'], ["b.mp3", '"y"']]),
        ("a.csv", "path,text\na.wav,x\n\ufeffpath,text\n\ufeffb.wav,y", [["a.wav", "x"], ["b.wav", "y"]]),
        ("a.csv", "path,text\na.wav,A dog\nbarks\nb.wav,y", [*["malformed_row"] * 2, ["b.wav", "y"]]),
        ("a.csv", "youtube_id,start_time,caption\n-x_1,30,y", [["-x_1.wav", "y"]]),
        (
            "a.json",
            '[{"path": "a.mp4", "cap": ["x", "y"]}, {"path": "b.mp4", "cap": "z"}, 3]',
            [["a.mp4", "x", "y"], ["b.mp4", "z"], "malformed_row"],
        ),
        (
            "a.jsonl",
            '{"file": "a", "text": "\\ud800"}\n{"file": \n{"file": "b", "text": "x"}',
            [*["malformed_row"] * 2, ["b", "x"]],
        ),
    ],
)
def test_layouts_and_bad_rows(tmp_path, name, content, expected):
    assert rows(tmp_path / name, content) == expected


@pytest.mark.parametrize(
    "content",
    [
        'LJ001-0001|a|"x, y\nLJ001-0002|z',
        'sep=|\nMy corpus||\n||\nLJ001-0001| a| "x, y\nLJ001-0002| z| ',
        '"LJ001-0001"|"a"|"""x, y"\n"LJ001-0002"|"z"|""',
        *(delimited([["LJ001-0001", "a", '"x, y'], ["LJ001-0002", "z", ""]], delimiter=mark) for mark in ",;\t"),
    ],
)
def test_every_saving_of_ljspeech_gives_the_same_rows(tmp_path, content):
    assert rows(tmp_path / "a.csv", content) == [["wavs/LJ001-0001.wav", '"x, y'], ["wavs/LJ001-0002.wav", "z"]]


def test_first_rows_of_a_table_with_no_header_are_never_taken_for_a_title(tmp_path):
    expected = [["wavs/empty.wav"], ["wavs/own.wav", "x"], ["wavs/LJ001-0002.wav", "y"]]
    assert rows(tmp_path / "a.csv", "empty||\nown|x\nLJ001-0002|y") == expected


@pytest.mark.parametrize("size", [1_000_001, 9_000_000])
def test_cell_past_the_limit_costs_its_row(tmp_path, size):
    [refused, kept] = records(tmp_path / "a.csv", f'path,text\na.wav,"{"x" * size}"\nb.wav,{"y" * 200_000}')
    assert "limit" in refused.detail
    assert (kept.reason, len(kept.captions[0])) == (None, 200_000)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "path,text\n\n", "a header and no rows"),
        ("a.csv", "name;caption_1\na.wav;b", r"no audio column \(found: name, caption_1\)\. Set columns\.audio"),
        ("a.csv", "path,text,Text\na,b,c", "two columns named"),
        ("a.csv", "path,text\na.wav,café".encode("cp1252"), r"a\.csv is not utf-8.*`encoding`"),
        ("a.csv", "path,text\na.wav,x".encode("utf-16"), "`encoding`"),
        ("a.json", '[{"path": "a"}, {"pa', "not valid JSON"),
        ("a.json", '{\n"data": [\n]}', "one object a line"),
        ("a.xlsx", "path,text", "not an .xlsx"),
        ("a.csv.gz", SAVINGS["table.csv.gz"][:-12], "cut short"),
        ("a.xls", "", "Save it as"),
        ("a.parquet", parquet(OBJECTS)[:-20], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_table_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(AudiotokError, match=message):
        records(tmp_path / name, content)


def test_earlier_usual_name_wins_and_is_mentioned(tmp_path):
    assert rows(tmp_path / "a.csv", "label,path,text,file_name\nl,p,t,f") == [["f", "t"]]
    notes = open_reader("source", Source(table=str(tmp_path / "a.csv"))).notes
    assert ["took 'file_name'" in notes[0], "took 'text'" in notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("content", "keys", "span"),
    [
        ("path,offset,duration\na,1.1,2.2", {}, (1.1, 3.3)),
        ("path;start;end\na;1,5;0:01:02.5", {}, (1.5, 62.5)),
        ("path,duration\na,2", {}, (None, None)),
        ("path,offset,duration\na,,2", {}, (None, None)),
        ("path,offset\na,3", {}, (3, None)),
        ("ytid,start_s,end_s\na,30,40", {"columns": {"audio": "Y{ytid}.flac"}}, (None, None)),
        ("path,start,end\na,30,40", {"spans": False}, (None, None)),
        ("path,from,to\na,3,4", {"columns": {"start": "from", "end": "to"}}, (3, 4)),
        ("path;start;end\na;1,375;2,5", {}, (1.375, 2.5)),
        ("path,onset,offset\na,1,1.5", {}, (1, 1.5)),
        ("path,begin_time,stop\na,1,1.5", {}, (1, 1.5)),
        ("path,Start (ms),End (ms)\na,100,1500", {}, (0.1, 1.5)),
        ("path,offset_ms,duration\na,100,1500", {}, (0.1, 1.6)),
        ("path,start,end\na,100,1500", {"time_unit": "milliseconds"}, (0.1, 1.5)),
        ("path;start;end\na;1,500;9000", {}, "malformed_row"),
        ("path,start,end\na,4,3", {}, "malformed_row"),
        ("path,start,end\na,,3", {}, "malformed_row"),
        ("path;start;end\na;1,250.5;1.300,25", {}, (1250.5, 1300.25)),
        ("path;start;end\na;1.250;1\u00a0300,25", {}, (1.25, 1300.25)),
    ],
)
def test_spans(tmp_path, content, keys, span):
    [record] = records(tmp_path / "a.csv", content, **keys)
    assert (record.reason or (record.start_s, record.end_s)) == span


@pytest.mark.parametrize(
    ("content", "keys", "path"),
    [
        ("A|x|x", {}, "wavs/A.wav"),
        ("A|x|x", {"audio": "wavs"}, "wavs/A.wav"),
        ("client_id,path,sentence\nc,a.mp3,x", {}, "clips/a.mp3"),
        ("path,cap\na.mp4,x", {}, "videos/a.mp4"),
        ("path,cap\nvideos/a.mp4,x", {}, "videos/a.mp4"),
        ("youtube_id\nx", {"columns": {"audio": "Y{youtube_id}.wav"}}, "Yx.wav"),
        ("path\n/data/set/a.wav", {"strip_prefix": "/data", "audio": "clips"}, "clips/set/a.wav"),
        ("path\nC:\\data\\a.wav", {"strip_prefix": "C:\\data\\"}, "a.wav"),
        ("path\n/database/a.wav", {"strip_prefix": "/data"}, "/database/a.wav"),
    ],
)
def test_where_the_audio_is_looked_for(tmp_path, monkeypatch, content, keys, path):
    monkeypatch.chdir(tmp_path)
    for folder in ("wavs", "clips", "videos"):
        (tmp_path / folder).mkdir()
    assert records(tmp_path / "a.csv", content, **keys)[0].uri == str(tmp_path / path)


def test_names_are_found_however_their_accents_spaces_and_slashes_are_spelled(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))
    (tmp_path / decomposed).mkdir()
    for name in (f"{decomposed}/{decomposed}.wav", " a.wav", "b.wav", " b.wav", "c\\d.wav"):
        (tmp_path / name).write_text("x")

    def find(name):
        try:
            return FileLocator().find(f"{tmp_path}/{name}")[0].removeprefix(f"{tmp_path}/")
        except BadInput as fault:
            return fault.reason

    expected = {
        f"{composed}\\{composed}.wav": f"{decomposed}/{decomposed}.wav",
        "a.wav": " a.wav",
        "A.WAV": " a.wav",
        "b.wav": "b.wav",
        "b.wav ": "ambiguous_audio",
        "c\\d.wav": "c\\d.wav",
        **dict.fromkeys(("*.wav", decomposed, "b.wav/x", "x" * 999, "a\0.wav", "x/" * 2000 + "x"), "missing_audio"),
    }
    assert {name: find(name) for name in expected} == expected


@needs_data
def test_every_real_table_reads_with_no_settings():
    expected = {  # rows, captions, and the first row's audio
        "audiocaps_test.csv": (4875, 4875, "7fmOlUlwoNg.wav"),
        "audiocaps_val.csv": (2475, 2475, "vfY_TJq7n_U.wav"),
        "audiofolder_uzbek_metadata_first300.csv": (300, 300, "audio/subfolder_2/"),
        "clotho_captions_development.csv": (3839, 5 * 3839, "Distorted AM Radio noise.wav"),
        "clotho_captions_evaluation.csv": (1045, 5 * 1045, "Santa Motor.wav"),
        "clotho_captions_validation.csv": (1045, 5 * 1045, "noisy stuff"),
        "clotho_evaluation_korean_cp949.csv": (1045, 5 * 1045, "Santa Motor.wav"),
        "common_voice_en_validated.tsv": (170, 170, "common_voice_en_43199993.mp3"),
        "common_voice_ta_validated.tsv": (13, 13, "common_voice_ta_37342302.mp3"),
        "common_voice_tw_validated.tsv": (225, 225, "common_voice_tw_41094461.mp3"),
        "ljspeech_metadata.csv": (13_100, 13_100, "wavs/LJ001-0001.wav"),
        "musiccaps_first300.csv": (300, 300, "-0Gj8-vB1q4.wav"),
        "nemo_common_voice_hy_first300.json": (300, 300, "/content/"),
        "nemo_librispeech_val_manifest.json": (57, 57, "/home/"),
    }
    assert {path.name for path in (DATA / "captions").iterdir()} >= expected.keys()
    for name, (count, captions, audio) in expected.items():
        read = records(DATA / "captions" / name, encoding="cp949" if "cp949" in name else "utf-8")
        assert (len(read), sum(len(record.captions) for record in read)) == (count, captions), name
        assert read[0].audio.startswith(audio), name
        assert not [record for record in read if record.reason or record.start_s is not None], name
    lines = (DATA / "captions" / "ljspeech_metadata.csv").read_text("utf-8").splitlines()
    assert [row[1] for row in rows(DATA / "captions" / "ljspeech_metadata.csv")] == [it.split("|")[2] for it in lines]


@pytest.mark.parametrize(
    ("content", "captions"),
    [
        ("a|one\nb|file\nc|three", ["one", "file", "three"]),
        ("first|one\nsecond|Audio\nthird|three", ["one", "Audio", "three"]),
        ("0001|path\n0002|two", ["path", "two"]),
        ("a.wav,file\nb.wav,two", ["file", "two"]),
        ("LJ001-0001|wav|wav\nLJ001-0002|two|two", ["wav", "two"]),
        ("My corpus | 2024\nfile|text\na.wav|one", ["one"]),
    ],
)
def test_caption_that_spells_a_column_s_name_is_no_header(tmp_path, content, captions):
    assert [row[-1] for row in rows(tmp_path / "metadata.csv", content)] == captions
