"""Make a small corpus to review, and run `audiotok review` on it."""

import re
import signal
from contextlib import contextmanager

from tests.support.corpus import DMEL, spoken
from tests.support.servers import background, until
from tests.support.subtitle_text import srt

HOSTILE = "=cmd() <img src=x onerror=alert(1)> &amp; '\"%_"
CAPTIONS = ["The quick fox", "A lazy dgo", "Café Müller", HOSTILE, "The last fox", "Another fox"]
PLUGIN = """
import audiotok

@audiotok.register_stage("grade")
def grade(samples):
    return {"grade": len(samples) / 1600}
"""


def recipe_to_review(corpus, **keys):
    """Write six clips whose grades are 5 to 10, a missing one, and a recording of two. A limit rejects the first."""
    rows = [
        [corpus.clip(f"{number}.wav", 0.5 + number / 10).name, text, ("ann", "bob")[number % 2]]
        for number, text in enumerate(CAPTIONS)
    ]
    corpus.table("clips.csv", "file_name,text,speaker", [*rows, ["gone.wav", "Missing", "cy"]])
    corpus.clip("raw/talk.wav", samples=spoken(0, 4, 2, 1, 2, 4))
    (corpus.root / "raw/talk.srt").write_text(srt((4, 6, "First line."), (7, 9, "Second line.")))
    (corpus.root / "own.py").write_text(PLUGIN)
    usual = {
        "sources": [{"table": "clips.csv"}, {"audio": "raw", "cut": {"min_seconds": 1, "max_seconds": 3}}],
        "plugins": "own.py",
        "stages": DMEL | {"grade": {}},
        "filters": {"where": {"grade": {"min": 6}}},
        "edits": "edits.csv",
    }
    return corpus.recipe(**usual | keys)


@contextmanager
def reviewing(recipe):
    """Run the command, and yield the page's URL. Ctrl-C must then end it quietly."""
    with background("audiotok", "review", recipe, "--port", 0) as process:
        until(lambda: "http://" in process.output() or process.poll() is not None)
        assert process.poll() is None, process.output()
        yield re.search(r"http://\S+", process.output())[0]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert "Traceback" not in process.output(), process.output()
