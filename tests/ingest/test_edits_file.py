"""An edits file reads the same however people save it, and a change to it loses nothing."""

import csv
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pytest

from audiotok import AudiotokError
from audiotok.ingest.edits import save_edits
from audiotok.ingest.edits.read_edits import Edit, read_edits
from audiotok.ingest.edits.save_edits import CellChange, EditConflict, save_changes
from audiotok.io.spreadsheet_text import escape_cell, unescape_cell

ROWS = [
    ["id", "action", "text", "speaker"],
    ["clips/a.wav", "drop", "", ""],
    ["clips/é.wav", "", 'Ça va, "Zoë"; oui', "Ann"],
    ["raw/talk.wav@3.0-5.25", "keep", "", ""],
]
EDITS = {
    "clips/a.wav": Edit("drop"),
    "clips/é.wav": Edit(None, 'Ça va, "Zoë"; oui', "Ann"),
    "raw/talk.wav@3.0-5.25": Edit("keep"),
}


def delimited(rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


SAVED_FORMS = {
    "plain": delimited().encode(),
    "Excel's CSV UTF-8": delimited().encode("utf-8-sig"),
    "Excel's Unicode text": delimited(delimiter="\t").encode("utf-16"),
    "semicolons": delimited(delimiter=";").encode(),
    "a line that names the separator": ("sep=;\r\n" + delimited(delimiter=";")).encode(),
    "an old Mac's line ends": delimited(lineterminator="\r").encode(),
    "all cells quoted": delimited(quoting=csv.QUOTE_ALL).encode(),
    "columns reversed": delimited([row[::-1] for row in ROWS]).encode(),
    "empty rows and columns": delimited([[*row, "", ""] for row in [*ROWS, [""] * 4, []]]).encode(),
    "capitals and spaces": delimited().replace("id,action", "ID, Action ").replace("drop", " Drop ").encode(),
    "a decomposed accent in an id": delimited().replace("é.wav", "e\u0301.wav").encode(),
    "times typed in another way": delimited().replace("3.0-5.25", "3-5.250").encode(),
    "two files joined": (delimited() * 2).encode(),
    "one clip on two rows": delimited([*ROWS[:2], [*ROWS[2][:3], ""], [ROWS[2][0], "", "", "Ann"], ROWS[3]]).encode(),
    "a column of notes": delimited([[*row, "note"] for row in ROWS]).encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "edits.csv"


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_reads_the_same_before_and_after_a_change(path, form):
    path.write_bytes(SAVED_FORMS[form])
    edits = read_edits(str(path))
    assert (edits.by_id, edits.warnings) == (EDITS, [])

    save_changes(
        str(path), [CellChange("clips/a.wav", "action", "drop", None), CellChange("new", "text", None, "a,b;c\td")]
    )
    expected = {key: edit for key, edit in EDITS.items() if key != "clips/a.wav"} | {"new": Edit(text="a,b;c\td")}
    assert read_edits(str(path)).by_id == expected


def test_workbook_and_json_lines_read_the_same(tmp_path):
    workbook = openpyxl.Workbook()
    for row in ROWS:
        workbook.active.append([cell or None for cell in row])
    workbook.save(tmp_path / "edits.xlsx")
    lines = (json.dumps(dict(zip(ROWS[0], row, strict=True))) for row in ROWS[1:])
    (tmp_path / "edits.jsonl").write_text("\n".join(lines))
    assert read_edits(str(tmp_path / "edits.xlsx")).by_id == read_edits(str(tmp_path / "edits.jsonl")).by_id == EDITS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,action\na,drop\n", "no column `id`"),
        (b"id,action\na,drop\nb,dorp\n", "line 3: action is 'dorp'"),
        (b"id,action\na,drop\na,keep\n", "line 3 gives a another action than line 2"),
        (b"id,text\na,one, two\n", "line 2 has 3 cells"),
        (b'id,text\na,"never closed\nb,two\n', "line 2 cannot be read"),
        (b"id,text\n,words\n", "line 2 has no id"),
        (b"id,text\na,#NAME?\n", "line 2: a spreadsheet took the text for a formula"),
        (b"id,text\n<<<<<<< HEAD\na,x\n=======\na,y\n>>>>>>> theirs\n", "line 2 marks a conflict"),
        (b"id,text,Text\n", "two columns named 'text'"),
        ("id,text\na,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_malformed_file_is_refused_with_its_cause_and_is_never_written(path, content, message):
    path.write_bytes(content)
    with pytest.raises(AudiotokError, match=message):
        read_edits(str(path))
    with pytest.raises(AudiotokError, match=message):
        save_changes(str(path), [CellChange("z", "action", None, "drop")])
    assert path.read_bytes() == content


def test_missing_file_and_unknown_column_are_warnings(path):
    assert "no edits file" in read_edits(str(path)).warnings[0]
    path.write_text("id,txt\na,words\n")
    assert "'txt' has no effect" in read_edits(str(path)).warnings[0]


def test_change_leaves_other_lines_notes_links_and_permissions_as_they_were(path, tmp_path):
    path.write_bytes(b"note;id;action\r\nhum ;a; Drop\r\nask Bo;b;drop\r\n")
    path.chmod(0o640)
    (link := tmp_path / "link.csv").symlink_to(path)
    save_changes(str(link), [CellChange("b", "action", "drop", None), CellChange("c", "text", None, "new")])
    assert path.read_bytes() == b'note;id;action;text\r\nhum ;a; Drop\r\n"ask Bo";"b";"";""\r\n"";"c";"";"new"\r\n'
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert sorted(file.name for file in tmp_path.iterdir()) == ["edits.csv", "link.csv"]


@pytest.mark.parametrize("text", ["=1+1", "+cmd|x", "- Hello", "@me", "007", "1/2", "3:15", "1e5", "TRUE", "May 5"])
def test_text_that_a_spreadsheet_would_run_or_convert_gets_an_apostrophe(path, text):
    save_changes(str(path), [CellChange("a", "text", None, text)])
    assert next(csv.DictReader(path.read_text().splitlines()))["text"] == f"'{text}"
    assert read_edits(str(path)).by_id["a"].text == text


def test_any_text_comes_back_as_it_was_saved(path):
    chance = random.Random(0)
    pieces = [*"'\"=-,;\t\n #1a", "é", "今", "#NAME?", "\n<<<<<<< ", "'Tis"]
    texts = {"".join(chance.choices(pieces, k=chance.randint(1, 5))).strip() for _ in range(1500)} - {""}
    assert all(unescape_cell(escape_cell(text)) == text for text in texts)
    text_by_id = {f"={number}": text for number, text in enumerate(sorted(texts))}
    save_changes(str(path), [CellChange(key, "text", None, text) for key, text in text_by_id.items()])
    assert {key: edit.text for key, edit in read_edits(str(path)).by_id.items()} == text_by_id


def test_changes_that_are_saved_at_once_all_stay(path):
    def drop(number):
        save_changes(str(path), [CellChange(f"clip{number}", "action", None, "drop")])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(drop, range(40)))
    assert len(read_edits(str(path)).by_id) == 40


def test_what_an_editor_saves_during_a_change_stays(path, monkeypatch):
    fsync = save_edits.os.fsync

    def save_in_editor(descriptor):
        monkeypatch.setattr(save_edits.os, "fsync", fsync)
        path.write_text("id,action\ntheirs,keep\n")

    monkeypatch.setattr(save_edits.os, "fsync", save_in_editor)
    save_changes(str(path), [CellChange("ours", "action", None, "drop")])
    assert read_edits(str(path)).by_id == {"theirs": Edit("keep"), "ours": Edit("drop")}


def test_cell_that_was_changed_elsewhere_is_a_conflict_and_nothing_is_saved(path):
    path.write_text("id,text\na,theirs\n")
    with pytest.raises(EditConflict, match="changed elsewhere to 'theirs'"):
        save_changes(str(path), [CellChange("b", "text", None, "fine"), CellChange("a", "text", None, "ours")])
    assert path.read_text() == "id,text\na,theirs\n"


def test_file_on_s3_is_created_changed_and_read(bucket):
    uri = f"{bucket.uri}/edits.csv"
    for clip_id in "ab":
        save_changes(uri, [CellChange(clip_id, "action", None, "drop")])
    assert read_edits(uri).by_id == {"a": Edit("drop"), "b": Edit("drop")}
