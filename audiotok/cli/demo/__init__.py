"""A small corpus, made on the spot, and a recipe for it."""

import csv
import logging
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import soundfile

from audiotok.cli.demo.sounds import RATE_HZ, SOUNDS, Wave, band_pass
from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.model_files import ModelUnavailable

MIMI, CLAP, ROBERTA = "kyutai/mimi", "laion/clap-htsat-unfused", "FacebookAI/roberta-base"
PITCHES = {"low": 0.7, "medium": 1.0, "high": 1.45}

_RECIPE = """\
# The audiotok demo. Edit this file and run it again: only what changed is computed.
store: store
sources:
  - {{table: captions.csv, audio: clips}}
splits: {{train: 0.8, val: 0.2}}
filters: {{min_seconds: 0.5, max_seconds: 30}}
stages:
  mel: {{}}
  codec: {codec}
  {clap}
pairs: {{table: votes.csv}}
exports:
  - {{format: dpo, to: out/dpo}}
  - {{format: npy, to: out/npy}}
  - {{format: jsonl, to: out/jsonl}}
  - {{format: report, to: out/report.html}}
"""

log = logging.getLogger("audiotok")


def _save(path: Path, wave: Wave) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.7 * wave / np.abs(wave).max(), RATE_HZ)


def write_corpus(folder: Path) -> None:
    """Each vote prefers a clip to a spoiled copy of it. One row names a missing file, to show a reject."""
    noise = np.random.default_rng(0)
    captions, votes = [["file_name", "caption_1", "caption_2"]], [["prompt", "chosen", "rejected"]]
    for sound, (make, sentence, phrase) in SOUNDS.items():
        for word, pitch in PITCHES.items():
            name = f"{sound}-{word}.wav"
            wave = make(np.arange(int(noise.uniform(2, 4) * RATE_HZ)) / RATE_HZ, pitch, noise)
            _save(folder / "clips" / name, wave)
            captions.append([name, sentence.format(f"{word}-pitched"), phrase.format(f"{word.title()}-pitched")])
            if word != "medium":
                hiss = band_pass(noise.normal(size=len(wave)), 2000, 10_000) * wave.std()
                _save(folder / "spoiled" / name, wave + hiss if word == "low" else np.tanh(20 * wave / wave.std()))
                votes.append([captions[-1][1], f"clips/{name}", f"spoiled/{name}"])
    captions.append(["thunder.wav", "Thunder rolls in the distance", "This file is left out on purpose"])
    for name, rows in (("captions.csv", captions), ("votes.csv", votes)):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def _is_served(model: str, instead: str) -> bool:
    log.info("Fetching %s", model)
    try:
        find_checkpoint(model)
    except (ModelUnavailable, ConnectionError) as error:
        if isinstance(error, ConnectionError):  # so that the other models do not each wait out the hub's retries
            huggingface_hub.constants.HF_HUB_OFFLINE = True
        log.warning("The Hugging Face hub does not serve %s here, so the demo's recipe %s.", model, instead)
        return False
    return True


def make_demo(folder: Path) -> Path:
    """Give the recipe's path. A demo that is already there is kept as the user left it."""
    recipe = folder / "recipe.yaml"
    if recipe.is_file() and (folder / "spoiled" / "bell-low.wav").is_file():
        log.info("Keeping the demo that is in %s", folder)
        return recipe
    for name in ("recipe.yaml", "captions.csv", "votes.csv", "clips", "spoiled", "store", "out"):
        if (folder / name).exists():
            raise AudiotokError(f"{folder} already has {name}, which the demo would replace. Name another folder.")
    codec = f"{{model: {MIMI}, codebooks: 8}}"
    if not _is_served(MIMI, "uses the built-in dmel"):
        codec = f"{{model: dmel}}   # in place of {codec}"
    clap = f"clap: {{model: {CLAP}, audio: true}}"
    if not _is_served(CLAP, f"tries {ROBERTA}"):
        served = _is_served(ROBERTA, "has no text stage")
        clap = f"clap: {{model: {ROBERTA}}}   # in place of {clap[6:]}" if served else f"# {clap}"
    write_corpus(folder)
    recipe.write_text(_RECIPE.format(codec=codec, clap=clap))
    log.info("Wrote the corpus and %s", recipe)
    return recipe
