"""Silero VAD, on the graph of its own package that takes many frames at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk
from audiotok.models.packaged import onnx_session, packaged_file

RATE_HZ = 16_000
FRAME_SAMPLES, CONTEXT_SAMPLES = 512, 64
FRAMES_PER_CALL = 512
SPEECH_BONUS_DB = 30  # what being sure of speech adds to a frame's strength


def vad_file() -> Path:
    return packaged_file("silero_vad", "data/silero_vad_16k_sequence.onnx", "speech")


class Vad:
    def __init__(self) -> None:
        self._session = onnx_session(vad_file())

    def speech_probs(self, blocks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        """A piece at a time: its samples, and for each of its frames how likely it is to be speech."""
        hidden = cell = np.zeros((1, 1, 128), np.float32)
        context = np.zeros(CONTEXT_SAMPLES, np.float32)
        for piece in rechunk(blocks, FRAMES_PER_CALL * FRAME_SAMPLES):
            padded = np.concatenate([context, piece, np.zeros(-len(piece) % FRAME_SAMPLES, np.float32)])
            windows = sliding_window_view(padded, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES].copy()
            chances, hidden, cell = self._session.run(None, {"input": windows, "h": hidden, "c": cell})
            context = padded[-CONTEXT_SAMPLES:]
            yield piece, chances

    def find_speech(self, blocks: Iterable[Samples]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Give the speech as Silero's defaults find it, [segments, 2] in samples, and each frame's strength in dB."""
        from silero_vad import get_speech_timestamps_from_probs  # which imports torch

        chances, strengths, count = [], [], 0
        for piece, its_chances in self.speech_probs(blocks):
            power = np.square(np.pad(piece, (0, -len(piece) % FRAME_SAMPLES))).reshape(-1, FRAME_SAMPLES).mean(axis=1)
            strengths.append((10 * np.log10(power + 1e-10) + 100 + SPEECH_BONUS_DB * its_chances).astype(np.uint8))
            chances.append(its_chances)
            count += len(piece)
        found = get_speech_timestamps_from_probs(np.concatenate(chances), audio_length_samples=count)
        return np.array([(it["start"], it["end"]) for it in found], np.int64).reshape(-1, 2), np.concatenate(strengths)
