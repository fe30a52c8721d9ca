"""The tests of Whisper share these functions."""

import numpy as np

from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.speech.transcriber import Transcriber

NOISE = np.random.default_rng(0).normal(0, 0.003, 32_000).astype("f")  # two quiet seconds with no speech


def transcriber(folder, language=None):
    """Load the Whisper model in this folder on the CPU."""
    return Transcriber(find_checkpoint(str(folder), more=["generation_config.json"]), language, "cpu")
