"""Create the files for `audiotok demo`: a small corpus of synthesized sounds, and a recipe that processes it."""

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

MIMI = "kyutai/mimi"
CLAP = "laion/clap-htsat-unfused"
ROBERTA = "FacebookAI/roberta-base"
PITCHES = {"low": 0.7, "medium": 1.0, "high": 1.45}  # factors that multiply a sound's frequencies
_PEAK_AMPLITUDE = 0.7
_DEMO_NAMES = ("recipe.yaml", "captions.csv", "votes.csv", "clips", "spoiled", "store", "out")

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


def make_demo(folder: Path) -> Path:
    """Write the demo into a folder, and return its recipe's path. An existing demo is kept as the user left it."""
    recipe = folder / "recipe.yaml"
    is_existing_demo = recipe.is_file() and (folder / "spoiled" / "bell-low.wav").is_file()
    if is_existing_demo:
        log.info("Keeping the demo that is in %s", folder)
        return recipe
    for name in _DEMO_NAMES:
        if (folder / name).exists():
            raise AudiotokError(f"{folder} already has {name}, which the demo would replace. Name another folder.")

    recipe_text = _RECIPE.format(codec=_choose_codec_settings(), clap=_choose_clap_line())
    write_corpus(folder)
    recipe.write_text(recipe_text)
    log.info("Wrote the corpus and %s", recipe)
    return recipe


def _choose_codec_settings() -> str:
    """Return the YAML settings of the codec stage: Mimi if it can be fetched, or else the built-in dmel."""
    mimi_settings = f"{{model: {MIMI}, codebooks: 8}}"
    if _try_fetch(MIMI, fallback="uses the built-in dmel"):
        return mimi_settings
    return f"{{model: dmel}}   # in place of {mimi_settings}"


def _choose_clap_line() -> str:
    """Return the YAML line for the embedding stage: CLAP, or else RoBERTa, or a comment if neither can be fetched."""
    clap_settings = f"{{model: {CLAP}, audio: true}}"
    if _try_fetch(CLAP, fallback=f"tries {ROBERTA}"):
        return f"clap: {clap_settings}"
    if _try_fetch(ROBERTA, fallback="has no text stage"):
        return f"clap: {{model: {ROBERTA}}}   # in place of {clap_settings}"
    return f"# clap: {clap_settings}"


def _try_fetch(model: str, fallback: str) -> bool:
    """Fetch a model from the hub and return True. If that fails, log what the recipe does instead and return False."""
    log.info("Fetching %s", model)
    try:
        find_checkpoint(model)
    except (ModelUnavailable, ConnectionError) as error:
        if isinstance(error, ConnectionError):
            # Go offline, so that the other models do not each wait for the hub's retries.
            huggingface_hub.constants.HF_HUB_OFFLINE = True
        log.warning("The Hugging Face hub does not serve %s here, so the demo's recipe %s.", model, fallback)
        return False
    return True


def write_corpus(folder: Path) -> None:
    """Write every sound at three pitches, a table of captions, and a table of preference votes.

    Each vote prefers a clip to a degraded copy of it. One caption row names a missing file, to show a rejected row.
    """
    rng = np.random.default_rng(0)
    caption_rows = [["file_name", "caption_1", "caption_2"]]
    vote_rows = [["prompt", "chosen", "rejected"]]
    for sound_name, (synthesize, first_template, second_template) in SOUNDS.items():
        for pitch_name, pitch in PITCHES.items():
            file_name = f"{sound_name}-{pitch_name}.wav"
            sample_count = int(rng.uniform(2, 4) * RATE_HZ)
            wave = synthesize(np.arange(sample_count) / RATE_HZ, pitch, rng)
            _write_wav(folder / "clips" / file_name, wave)

            first_caption = first_template.format(f"{pitch_name}-pitched")
            second_caption = second_template.format(f"{pitch_name.title()}-pitched")
            caption_rows.append([file_name, first_caption, second_caption])

            # The low clip's copy gets hiss, and the high clip's copy gets distortion.
            if pitch_name != "medium":
                hiss = band_pass(rng.normal(size=len(wave)), 2000, 10_000) * wave.std()
                degraded = wave + hiss if pitch_name == "low" else np.tanh(20 * wave / wave.std())
                _write_wav(folder / "spoiled" / file_name, degraded)
                vote_rows.append([first_caption, f"clips/{file_name}", f"spoiled/{file_name}"])

    caption_rows.append(["thunder.wav", "Thunder rolls in the distance", "This file is left out on purpose"])
    _write_table(folder / "captions.csv", caption_rows)
    _write_table(folder / "votes.csv", vote_rows)


def _write_wav(path: Path, wave: Wave) -> None:
    """Write a wave, scaled so that its peak is `_PEAK_AMPLITUDE`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, _PEAK_AMPLITUDE * wave / np.abs(wave).max(), RATE_HZ)


def _write_table(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
