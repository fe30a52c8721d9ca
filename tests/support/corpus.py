"""Make small corpora and run them, and find the real corpus that some tests read."""

import csv
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import audiotok
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.cli import app
from audiotok.ingest.open_sources import open_reader
from audiotok.io import files
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.model_files import ModelUnavailable
from audiotok.pipeline.direct import run_directly
from audiotok.recipe.source_settings import Source
from audiotok.runtime.workers.base import InProcessWorkers

DATA = Path(os.environ.get("AUDIOTOK_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
KNOWN_FOLDERS = {
    "speech": ("librispeech/", "ljspeech/", "common_voice/en/", "common_voice/ta/", "common_voice/tw/"),
    "sounds": ("esc10/", "librosa/"),
}
DMEL = {"codec": {"model": "dmel"}}


def needs_data(test):
    absent = pytest.mark.skipif(not DATA.is_dir(), reason="no real audio: set AUDIOTOK_TEST_DATA to its folder")
    return pytest.mark.download(absent(test))


def real_rows(name):
    """Return the rows of `speech` or `sounds` that the tests know. The corpus may gain folders that they do not."""
    with (DATA / name / "metadata.csv").open(encoding="utf-8", newline="") as table:
        return [row for row in csv.DictReader(table) if row["file_name"].startswith(KNOWN_FOLDERS[name])]


def real_paths(name, folder=""):
    """Return the paths of `real_rows`, or only those whose names start with `folder`."""
    return [DATA / name / row["file_name"] for row in real_rows(name) if row["file_name"].startswith(folder)]


def cli(*arguments):
    """Run a command in this process, and return what it prints."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def succeed(*arguments):
    """Run a command in this process, and check that its exit status is 0."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def from_hub(model, *more):
    """Return the model's folder, or skip the test if the hub does not serve it."""
    try:
        return find_checkpoint(model, more=more).folder()
    except (ModelUnavailable, ConnectionError):
        pytest.skip(f"the hub does not serve {model} here")


def sound(name, seconds=0.5, rate=16_000):
    """Return tones in noise that change every 50 ms, and are the same for the same name."""
    rng = np.random.default_rng(zlib.crc32(str(name).encode()))
    count = round(seconds * rate)
    steps = np.arange(count) // (rate // 20)
    hz, level, noise = (rng.uniform(*bounds, steps[-1] + 1)[steps] for bounds in ((80, 3000), (0.02, 0.4), (0, 0.3)))
    return (level * (np.sin(2 * np.pi * np.cumsum(hz) / rate) + noise * rng.normal(size=count))).astype(np.float32)


def voice(name, seconds, rate=16_000):
    """Return made-up syllables that Silero takes for speech: a gliding buzz, shaped by the formants of vowels."""
    rng = np.random.default_rng(zlib.crc32(str(name).encode()))
    times = np.arange(round(seconds * rate)) / rate
    knots = np.arange(0, seconds + 0.2, 0.18)
    pitch = np.interp(times, knots, rng.uniform(105, 165, len(knots)))
    vowels = np.array([(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410), (300, 870, 2240)])
    formants = [np.interp(times, knots, hz) for hz in vowels[np.cumsum(rng.integers(1, 5, len(knots))) % 5].T]
    phase, samples = 2 * np.pi * np.cumsum(pitch) / rate, np.zeros(len(times))
    for nth in range(1, 24):
        gains = (
            level / (1 + ((nth * pitch - hz) / 90) ** 2) for hz, level in zip(formants, (1, 0.5, 0.2), strict=True)
        )
        samples += sum(gains) * np.sin(nth * phase)
    return (0.15 * samples * (0.1 + np.sin(np.pi * times / 0.18) ** 2) + rng.normal(0, 1e-3, len(times))).astype("f")


def spoken(*lengths, name=""):
    """Return speech and pauses by turns, each of the given length in seconds."""
    parts = [
        np.zeros(round(it * 16_000), "f") if at % 2 else voice((name, at), it) for at, it in enumerate(lengths) if it
    ]
    return np.concatenate(parts)


def dmel_of(path):
    return audiotok.load_codec("dmel").encode([audiotok.read_audio(path, 16_000)[0]])[0]


def heard(clip, channel=None):
    """Return the exact samples that the stages get for a published clip."""
    place = clip["cell"], clip["start_s"], clip["end_s"]
    reference = AudioRef(clip["audio"], files.stat(clip["audio"]), *place, channel=channel)
    return np.concatenate([block.mono() for block in AudioOpener([reference]).blocks(reference)])


def read(**keys):
    """Return a source's reader and its records."""
    reader = open_reader("source", Source.model_validate(json.loads(json.dumps(keys, default=str))))
    return reader, list(reader.records())


def computed(summary):
    return {name: work["computed"] for name, work in summary["stages"].items()}


def whole(store):
    """Return the current version's clips and rejects, without anything that depends on the store's history."""
    data = audiotok.open_dataset(store)
    clips = [
        {key: it.tobytes() if isinstance(it, np.ndarray) else it for key, it in clip.items() if key != "audio"}
        for clip in data
    ]
    return clips, data.rejects()[["source", "row", "reason"]].to_dict("records")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run(recipe, **options):
    """Run a recipe's steps in this process, with no Prefect."""
    return run_directly(recipe, workers=InProcessWorkers(), **options)


def plan(recipe, **options):
    return audiotok.plan(recipe, workers=InProcessWorkers(), **options)


class Corpus:
    def __init__(self, root, runner=run):
        self.runner = runner
        self.root = root
        self.store = root / "store"
        self.recipe_path = root / "recipe.yaml"

    def clip(self, name, seconds=0.5, samples=None, rate=16_000, **options):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, sound(name, seconds, rate) if samples is None else samples, rate, **options)
        return path

    def table(self, name, header, rows):
        with (self.root / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return self.root / name

    def table_of_dicts(self, name, rows):
        return self.table(name, ",".join(rows[0]), [row.values() for row in rows])

    def captioned(self, count):
        """Write clips 0 to count - 1, of different lengths, and their table. Existing clips are left alone."""
        names = [f"{number}.wav" for number in range(count)]
        for number, name in enumerate(names):
            if not (self.root / name).exists():
                self.clip(name, 0.3 + 0.05 * (number % 9))
        return self.name_clips(names)

    def name_clips(self, names):
        self.table("clips.csv", "file_name,text", [[name, f"caption of {name}"] for name in names])
        return names

    def recipe(self, **keys):
        recipe = {"store": "store", "sources": [{"table": "clips.csv"}], "stages": DMEL, "workers": 1} | keys
        self.recipe_path.write_text(json.dumps(recipe, default=str))
        return self.recipe_path

    def run(self, **keys):
        summary = self.runner(self.recipe(**keys))
        rows = summary["rows"]
        assert rows["read"] == rows["accepted"] + rows["rejected"]
        assert rows["rejected"] == sum(summary["reasons"].values()) == len(self.data().rejects())
        return summary

    def data(self, **options):
        return audiotok.open_dataset(self.store, **options)

    def reasons(self):
        rejects = self.data().rejects()
        return dict(zip(rejects["row"], rejects["reason"], strict=True))
