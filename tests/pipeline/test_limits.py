"""Each test runs an input that is large in one way, under a cap on memory and time."""

import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import soundfile

from tests.support.corpus import DMEL, sound
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow

MOST_BYTES, MOST_SECONDS = 1.5e9, 120
EXPORTS = [{"format": name, "to": f"out/{name}"} for name in ("jsonl", "parquet", "report")]
SCRIPT = """
import json, sys
from audiotok import AudiotokError
from audiotok.pipeline.direct import run_directly
from audiotok.runtime.workers.base import InProcessWorkers
try:
    print(json.dumps(run_directly(sys.argv[1], workers=InProcessWorkers())))
except AudiotokError as error:
    print(json.dumps(str(error)))
"""


def capped(recipe):
    """Run a recipe in a new process within the caps. Return its summary, or its error message."""
    deadline = time.monotonic() + MOST_SECONDS
    with psutil.Popen([sys.executable, "-c", SCRIPT, recipe], stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            while process.poll() is None:
                assert process.memory_info().rss < MOST_BYTES
                assert time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            if process.poll() is None:
                process.kill()
        return json.load(process.stdout)


def test_1200_transcripts_of_40_kb(corpus):
    corpus.clip("long.wav", 13)
    words = np.random.default_rng(0).integers(97, 123, (1200, 40_000), np.uint8)
    rows = [["long.wav", it.tobytes().decode(), at / 100, at / 100 + 0.01] for at, it in enumerate(words)]
    for count in (1199, 1200):  # the second is compared with the first
        corpus.table("clips.csv", "file_name,text,start,end", rows[:count])
        assert capped(corpus.recipe(exports=EXPORTS if count == 1200 else []))["clips"] == count
    assert corpus.data()[1199]["captions"] == [rows[-1][1]]


def test_one_clip_with_3000_captions(corpus):
    captions = [f"{at} {'words ' * 30}" for at in range(3000)]
    corpus.table("clips.csv", "file_name,text", zip([corpus.clip("a.wav").name] * 3000, captions, strict=True))
    assert capped(corpus.recipe(exports=EXPORTS))["exports"][0]["lines"] == 3000
    assert corpus.data()[0]["captions"] == captions


@pytest.mark.parametrize("depth", [500, 200_000])
def test_deeply_nested_json(corpus, depth):
    good, deep = '{"path": "a.wav", "text": "a"}', '{"path": "a.wav", "x": ' + '{"x": [' * depth + "]}" * depth + "}"
    corpus.clip("a.wav")
    (corpus.root / "list.json").write_text(f"[{good}, {deep}]")
    assert "nested past the limit of 64" in capped(corpus.recipe(sources={"table": "list.json"}))
    (corpus.root / "lines.json").write_text(f"{good}\n{deep}")
    assert capped(corpus.recipe(sources={"table": "lines.json"}))["reasons"] == {"malformed_row": 1}


def test_ten_hour_clip(corpus):
    minute = sound("long", 60, 1000)  # at a low rate, which costs the codec as much and the disk far less
    with soundfile.SoundFile(corpus.root / "long.wav", "w", 1000, 1) as file:
        for _ in range(600):
            file.write(minute)
    corpus.name_clips([corpus.clip("a.wav").name, "long.wav"])
    assert capped(corpus.recipe(stages=DMEL | {"mel": {}}, exports=EXPORTS))["reasons"] == {"too_long": 1}
    assert corpus.data().rejects()["detail"][0].startswith("codec takes up to 5,243 s")
    summary = capped(corpus.recipe(stages={"codec": {"model": "dmel", "codebooks": 11}}, exports=EXPORTS))
    assert (summary["reasons"], corpus.data()[1]["tokens"].shape) == ({}, (1_440_001, 11))


def test_3840_cut_clips_do_not_each_hold_their_recording_s_column_of_250_kb(corpus):
    times = [f"00:{second // 60:02}:{second % 60:02},000" for second in range(241)]
    cues = "".join(f"{number}\n{times[number]} --> {times[number + 1]}\nline\n\n" for number in range(240))
    notes = np.random.default_rng(0).integers(97, 123, (16, 250_000), np.uint8)
    rows = [{"path": f"{number}.wav", "notes": notes[number].tobytes().decode(), "lot": number} for number in range(16)]
    for row in rows:
        corpus.clip(row["path"], 240, rate=1000)
        (corpus.root / row["path"]).with_suffix(".srt").write_text(cues)
    (corpus.root / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"table": "clips.jsonl", "cut": {"min_seconds": 0.5, "max_seconds": 1.5}}
    keys = {"filters": {"where": {"id": {"none_of": "clips/1.wav@0.0-1.0"}}}, "held_out": {"test": {"lot": 15}}}
    assert capped(corpus.recipe(sources=source, stages={}, **keys))["clips"] == 3839
    assert corpus.data().splits == {"test": 240, "train": 3599}
    assert [corpus.data()[index]["notes"] for index in (239, 240, 3838)] == [rows[row]["notes"] for row in (0, 1, 15)]
