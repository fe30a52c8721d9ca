"""Voice activity detection (VAD) with Silero VAD, on mono audio at 16 kHz.

The model is the ONNX file in the `silero_vad` package that takes many frames in one call. A frame is 32 ms.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples, rechunk
from audiotok.models.packaged import onnx_session, packaged_file

RATE_HZ = 16_000
FRAME_SAMPLES = 512
FRAME_MS = 1000 * FRAME_SAMPLES // RATE_HZ
CONTEXT_SAMPLES = 64  # The model sees each frame together with this many samples before it.
FRAMES_PER_CALL = 512
SPEECH_PROB = 0.5  # A frame with this probability counts as speech, as in Silero's own default.
SURE_SPEECH_PROB = 0.9
SPEECH_BONUS_DB = 30  # what a speech probability of 1 adds to a frame's strength
# The model misses speech in very quiet audio. So audio whose RMS level is under QUIET_DB is raised to USUAL_DB.
QUIET_DB = -50
USUAL_DB = -26
MAX_GAIN_DB = 60
_LSTM_STATE_SHAPE = (1, 1, 128)
_POWER_FLOOR = 1e-10  # -100 dB
_LEVEL_OFFSET_DB = 100  # makes the level of silence 0, so that strengths fit in uint8


def vad_file() -> Path:
    """Return the path of the model's ONNX file, which comes with audiotok's `speech` extra."""
    return packaged_file("silero_vad", "data/silero_vad_16k_sequence.onnx", "speech")


def gain_for_quiet_audio(rms: float) -> float | None:
    """Return the gain in whole dB that the model needs for audio of this RMS level, or None if it needs none."""
    if rms <= 0:
        return None
    level_db = 20 * math.log10(rms)
    return float(min(round(USUAL_DB - level_db), MAX_GAIN_DB)) if level_db < QUIET_DB else None


def frame_strengths(samples: Samples, speech_probs: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Return each frame's *strength* in dB: its level above silence, plus a bonus for its probability of speech."""
    strengths: NDArray[np.uint8] = (_frame_levels_db(samples) + SPEECH_BONUS_DB * speech_probs).astype(np.uint8)
    return strengths


def speech_probs_from_strengths(samples: Samples, strengths: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Undo `frame_strengths` for the whole frames of some samples. A probability is recovered to within 0.02."""
    frame_count = min(len(samples) // FRAME_SAMPLES, len(strengths))
    levels_db = _frame_levels_db(samples[: frame_count * FRAME_SAMPLES])
    bonuses_db = strengths[:frame_count] + np.float32(0.5) - levels_db  # A strength was rounded down.
    return np.asarray((bonuses_db / SPEECH_BONUS_DB).clip(0, 1), np.float32)


def _frame_levels_db(samples: Samples) -> NDArray[np.float32]:
    padded = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))  # to a whole number of frames
    power = np.square(padded).reshape(-1, FRAME_SAMPLES).mean(axis=1)
    return np.asarray(10 * np.log10(power + _POWER_FLOOR) + _LEVEL_OFFSET_DB)


class Vad:
    """A loaded Silero VAD model. Its methods take a recording as a stream of blocks of samples."""

    def __init__(self) -> None:
        self._session = onnx_session(vad_file())

    def speech_probs(self, blocks: Iterable[Samples]) -> Iterator[tuple[Samples, NDArray[np.float32]]]:
        """Yield the audio in chunks. Each chunk's samples come with the probability of speech in each of its frames."""
        # The LSTM's two states, and the last samples of the previous chunk, carry over from chunk to chunk.
        hidden = np.zeros(_LSTM_STATE_SHAPE, np.float32)
        cell = np.zeros(_LSTM_STATE_SHAPE, np.float32)
        context = np.zeros(CONTEXT_SAMPLES, np.float32)
        for chunk in rechunk(blocks, FRAMES_PER_CALL * FRAME_SAMPLES):
            padding = np.zeros(-len(chunk) % FRAME_SAMPLES, np.float32)
            padded = np.concatenate([context, chunk, padding])
            # Each row holds one frame, with its context in front.
            frames = sliding_window_view(padded, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES].copy()
            probs, hidden, cell = self._session.run(None, {"input": frames, "h": hidden, "c": cell})
            context = padded[-CONTEXT_SAMPLES:]
            yield chunk, probs

    def find_speech(self, blocks: Iterable[Samples]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Find the speech in a recording, with Silero's default thresholds.

        Returns:
            segments: [segments, 2], the first and the end sample of each stretch of speech.
            strengths: [frames], in dB. The weakest frames are the best places to cut speech that has no pause.
        """
        from silero_vad import get_speech_timestamps_from_probs  # imported late, because it imports torch

        probs = []
        strengths = []
        num_samples = 0
        for chunk, chunk_probs in self.speech_probs(blocks):
            probs.append(chunk_probs)
            strengths.append(frame_strengths(chunk, chunk_probs))
            num_samples += len(chunk)
        timestamps = get_speech_timestamps_from_probs(np.concatenate(probs), audio_length_samples=num_samples)
        segments = np.array([(timestamp["start"], timestamp["end"]) for timestamp in timestamps], np.int64)
        return segments.reshape(-1, 2), np.concatenate(strengths)
