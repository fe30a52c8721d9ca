"""Do the CPU's share of transcription: divide a clip into windows, find their speech and compute their features.

None of this needs Whisper or torch, so a CPU worker can do it for a GPU's worker.

A *window* is up to 30 s of a clip, which is the most that Whisper takes. *VAD* is voice activity detection, whose
*frames* are 32 ms long. A frame's *strength* is its level plus a bonus for speech, as the cut step stores it.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.lufs import apply_gain
from audiotok.audio.whisper_features import WHISPER_HOP, whisper_features
from audiotok.models.speech.vad import (
    FRAME_MS,
    FRAME_SAMPLES,
    SURE_SPEECH_PROB,
    Vad,
    gain_for_quiet_audio,
    speech_probs_from_strengths,
)
from audiotok.models.speech.windows import WINDOW_SAMPLES, split_into_windows

MIN_SPEECH_FRAMES = 3  # A window goes to Whisper only if the VAD is sure of speech in this many frames.
SAMPLES_PER_MS = FRAME_SAMPLES // FRAME_MS
# After this many frames of padding, neither the log-mel frames nor Whisper's convolutions reach the audio any more.
_PADDING_FRAMES = 8


class AudioWindow(NamedTuple):
    """A window that has speech."""

    samples: Samples
    speech_probs: NDArray[np.float32]  # for each VAD frame
    log_mel: NDArray[np.float32]  # [frames, bands]
    start_ms: int  # in its clip


@cache
def _shared_vad() -> Vad:
    return Vad()  # Its session holds no state, so threads can share it.


def find_windows(blocks: Iterable[Samples], mel_bands: int) -> Iterator[AudioWindow]:
    """Yield those windows of a mono stream at 16 kHz in which the VAD finds speech."""
    start_sample = 0
    for samples in split_into_windows(blocks):
        yield from window_if_speech(samples, _detect_speech(samples), start_sample // SAMPLES_PER_MS, mel_bands)
        start_sample += len(samples)


def window_of_known_speech(
    blocks: Iterable[Samples], start_ms: int, strengths: NDArray[np.uint8], mel_bands: int
) -> Iterator[AudioWindow]:
    """Yield one window of a recording whose speech has been found already, without running the VAD again.

    The window starts `start_ms` into the recording. `strengths` starts with the first frame that starts inside it.
    """
    samples = np.concatenate(list(blocks))
    offset_ms = -start_ms % FRAME_MS
    probs = speech_probs_from_strengths(samples[offset_ms * SAMPLES_PER_MS :], strengths)
    if len(probs):
        # The window's own frames start up to 32 ms before the recording's. Each takes the nearest one's value.
        nearest = np.arange(math.ceil(len(samples) / FRAME_SAMPLES)) - round(offset_ms / FRAME_MS)
        yield from window_if_speech(samples, probs.take(nearest, mode="clip"), 0, mel_bands)


def window_if_speech(
    samples: Samples, speech_probs: NDArray[np.float32], start_ms: int, mel_bands: int
) -> Iterator[AudioWindow]:
    """Yield the window of these samples, unless it has no speech.

    Whisper's own no-speech probability is not enough: it transcribes noise as "you", and large-v3 does so with high
    confidence.
    """
    if np.count_nonzero(speech_probs >= SURE_SPEECH_PROB) >= MIN_SPEECH_FRAMES:
        yield AudioWindow(samples, speech_probs, window_log_mel(samples, mel_bands), start_ms)


def window_log_mel(samples: Samples, mel_bands: int) -> NDArray[np.float32]:
    """Return Whisper's features [frames, bands] for a window, with an even number of frames.

    They stop a few frames into the padding, since all later frames equal the last one.
    """
    frame_count = 2 * math.ceil(len(samples) / WHISPER_HOP / 2) + _PADDING_FRAMES
    padded = np.pad(samples, (0, min(frame_count * WHISPER_HOP, WINDOW_SAMPLES) - len(samples)))
    with whisper_features([padded], mel_bands) as features:
        return features.between(0, features.frames)


def _detect_speech(samples: Samples) -> NDArray[np.float32]:
    if not len(samples):
        return np.zeros(0, np.float32)
    gain_db = gain_for_quiet_audio(float(np.sqrt(np.square(samples).mean())))
    return np.concatenate([probs for _, probs in _shared_vad().speech_probs([apply_gain(samples, gain_db)])])
