"""Each recording gets its own sidecar files, wherever it is kept."""

import io
import os

import pytest

from audiotok.errors import BadInput
from audiotok.ingest.archive_paths import find_archive
from audiotok.ingest.sidecar_names import SPEAKER_TURNS, SUBTITLES, TEXT
from audiotok.ingest.sidecars import MAX_SIDECAR_BYTES, SidecarFinder, read_sidecar_text
from tests.support.file_contents import tar, zipped


@pytest.fixture(params=["folder", "zip", "tar"])
def find(request, tmp_path):
    """Return a function that saves files with some names, and gives the name of the first one's sidecar."""

    def find(names, kind=SUBTITLES, language=None):
        names = names.split()
        if request.param == "folder":
            for name in names:
                (tmp_path / name).write_bytes(b"x")
            path, cell = str(tmp_path / names[0]), None
        else:
            pack = zipped if request.param == "zip" else tar
            (archive := tmp_path / f"all.{request.param}").write_bytes(pack({f"in/{name}": b"x" for name in names}))
            path, cell = str(archive), find_archive(str(archive)).cell_of(f"{archive}/in/{names[0]}")
        sidecar = SidecarFinder().find(path, cell, kind, language)
        return sidecar and sidecar.name

    return find


@pytest.mark.parametrize(
    ("names", "language", "expected"),
    [
        ("Talk.wav talk.wav Talk.srt talk.srt", None, "Talk.srt"),
        ("talk.wav Talk.wav Talk.srt talk.srt", None, "talk.srt"),
        ("Talk.wav talk.wav talk.srt", None, None),
        ("Talk.wav TALK.srt Talk.vtt", None, "Talk.vtt"),
        ("Café.wav cafe\u0301.SRT", None, "cafe\u0301.SRT"),
        ("a.wav a.ass a.vtt a.srt a.en.srt", None, "a.srt"),
        ("a.wav a.srt a.wav.vtt", None, "a.wav.vtt"),
        ("a.wav a.en.wav a.en.srt", None, None),
        ("a.wav a.en.forced.srt a.en.sdh.srt", None, "a.en.sdh.srt"),
        ("a.wav a.default.eng.srt a.en.cc.srt a.en.hi.srt a.en.srt", None, "a.en.srt"),
        ("a.wav a.srt a.hi.srt a.en.hi.srt", "hi", "a.hi.srt"),
        ("a.wav a.srt a.eng.cc.srt a.ger.srt", "de", "a.ger.srt"),
        ("a.wav a.en-GB.srt a.en_US.srt", "en-US", "a.en_US.srt"),
        ("a.wav a.de.srt a.srt", "en", "a.srt"),
        ("a.wav a.de.srt a.backup.srt", "en", None),
    ],
)
def test_recording_gets_its_own_subtitles(find, names, language, expected):
    assert find(names, language=language) == expected


@pytest.mark.parametrize(("kind", "expected"), [(TEXT, "a.txt"), (SPEAKER_TURNS, "A.RTTM")])
def test_other_kinds_of_sidecar_are_found_in_the_same_way(find, kind, expected):
    assert find("a.wav a.srt a.txt A.RTTM b.txt", kind) == expected


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (os.mkdir, "is a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda path: os.symlink("gone", path), "link to nothing"),
        (lambda path: os.symlink(path, path), "link to nothing"),
    ],
)
def test_sidecar_that_is_no_file_is_bad_input(tmp_path, make, words):
    make(tmp_path / "a.txt")
    with pytest.raises(BadInput, match=f"bad_text: a.txt .*{words}"):
        SidecarFinder().find(str(tmp_path / "a.wav"), None, TEXT)


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_mark_wins_over_the_source_s_encoding(saved_as):
    assert read_sidecar_text(io.BytesIO("\ufeffé 好".encode(saved_as)), TEXT, "cp1252") == "é 好"


def test_sidecar_past_the_size_limit_is_refused():
    with pytest.raises(BadInput, match="limit of 32 MiB"):
        read_sidecar_text(io.BytesIO(bytes(MAX_SIDECAR_BYTES + 1)), TEXT, "utf-8")
