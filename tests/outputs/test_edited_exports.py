"""A file of an export that the user has edited is theirs, and is neither replaced nor removed."""

import json
import os
import re

import pytest

from audiotok import AudiotokError
from audiotok.io import files
from tests.support.corpus import DMEL, contents, run

EXPORTS = {
    "ljspeech": ({"format": "audio", "layout": "ljspeech", "to": "out"}, "out/train/metadata.csv"),
    "card": ({"format": "parquet", "to": "out"}, "out/README.md"),
    "part": ({"format": "jsonl", "to": "out"}, "out/train/clips-worker00-00000.jsonl.gz"),
    "page": ({"format": "report", "to": "out/page.html"}, "out/page.html"),
}


def edit_in_place(path):
    """Change one byte, and neither the size nor the time."""
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def without_digests(layout_path):
    """Make layout.json as the earlier releases wrote it."""
    layout = json.loads(layout_path.read_text())
    del layout["xxh3"]
    layout_path.write_text(json.dumps(layout))


@pytest.mark.parametrize("case", EXPORTS)
@pytest.mark.slow
def test_edit_of_the_same_size_stops_the_export_until_the_file_is_moved_away(corpus, case):
    export, name = EXPORTS[case]
    corpus.captioned(1)
    corpus.run(exports=[export])
    edit_in_place(corpus.root / name)
    before = contents(corpus.root / "out")
    corpus.captioned(2)
    with pytest.raises(AudiotokError, match=f"would replace {corpus.root / name},"):
        corpus.run(exports=[export])
    assert contents(corpus.root / "out") == before
    (corpus.root / name).unlink()
    assert corpus.run(exports=[export])["exports"][0]["written"]


def test_edited_clip_is_not_removed_with_its_row(corpus):
    names, keys = corpus.captioned(6), {"exports": [{"format": "audio", "to": "out"}], "stages": {}}
    corpus.run(**keys)
    [clip] = corpus.root.glob("out/train/5-*.wav")
    edit_in_place(clip)
    corpus.name_clips(names[:5])
    with pytest.raises(AudiotokError, match=f"would remove {clip},"):
        corpus.run(**keys)
    assert clip.exists()


@pytest.mark.slow
def test_export_of_an_earlier_release_is_taken_over_unless_it_was_edited(corpus):
    export, name = EXPORTS["ljspeech"]
    corpus.captioned(1)
    corpus.run(exports=[export])
    without_digests(layout := corpus.root / "out/layout.json")
    corpus.captioned(2)
    corpus.run(exports=[export])
    recorded = json.loads(layout.read_text())
    assert recorded["xxh3"].keys() == recorded["files"].keys()
    without_digests(layout)

    table = corpus.root / name
    table.write_text(table.read_text().replace("caption", "CAPTION"))
    os.utime(table, (layout.stat().st_mtime + 1,) * 2)
    corpus.captioned(3)
    with pytest.raises(AudiotokError, match=r"would replace .*metadata\.csv"):
        corpus.run(exports=[export])


@pytest.mark.slow
def test_edit_after_a_killed_swap_is_kept(corpus, monkeypatch):
    export, name = EXPORTS["ljspeech"]
    corpus.captioned(1)
    corpus.run(exports=[export])
    corpus.captioned(2)
    with monkeypatch.context() as patch:
        patch.setattr("audiotok.outputs.exports.output_folder.OutputFolder._move_into_place", lambda *_: os.close(-1))
        with pytest.raises(OSError, match="Bad file descriptor"):
            corpus.run(exports=[export])
    assert not (corpus.root / "out/layout.json").exists()
    edit_in_place(corpus.root / name)
    with pytest.raises(AudiotokError, match=r"would replace .*metadata\.csv"):
        corpus.run(exports=[export])
    edit_in_place(corpus.root / name)  # back to what it was
    assert corpus.run(exports=[export])["exports"][0]["clips"] == 2


def test_on_s3_a_file_of_a_racing_run_is_ours_and_an_uploaded_one_is_not(corpus, bucket):
    out = f"{bucket.uri}/out"
    keys = {"stages": DMEL, "exports": [{"format": "parquet", "to": out}]}
    corpus.captioned(1)
    run(corpus.recipe(**keys))
    first_layout = files.read_json(f"{out}/layout.json")
    corpus.captioned(2)
    run(corpus.recipe_path)
    files.write_json(f"{out}/layout.json", first_layout)  # as a slower run would leave it
    corpus.captioned(3)
    assert run(corpus.recipe_path)["exports"][0]["clips"] == 3

    with files.atomic_write(f"{out}/README.md") as card:
        card.write(b"My own words.")
    corpus.captioned(4)
    with pytest.raises(AudiotokError, match=re.escape(f"would replace {out}/README.md")):
        run(corpus.recipe_path)
