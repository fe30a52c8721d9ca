"""Describe the voice in one clip: its embedding, and whether it stays the same voice throughout.

To see whether the voice changes, the clip's speech is divided into *windows* of about 1.5 s, and each is embedded.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from audiotok.audio.chunking import Samples, rechunk
from audiotok.models.speech.speakers.embedder import Embedding, Features, SpeakerEmbedder, unit_length

CHUNK_SECONDS = 30  # A longer clip is embedded in chunks, and its embedding is their mean.
MIN_SECONDS = 0.25  # A shorter clip is repeated up to this length, and a shorter last chunk is left out.
# These count frames of 10 ms.
WINDOW_FRAMES = 150
MIN_WINDOW_FRAMES = 125
# A frame is silence if it is this far below the clip's loud frames. Silence has no voice, and would look like a change.
SILENCE_DB = 30
LOUD_QUANTILE = 0.95


class VoiceProfile(NamedTuple):
    embedding: Embedding
    consistency: float | None  # None if the clip has too little speech to divide


def profile_voice(embedder: SpeakerEmbedder, blocks: Iterable[Samples]) -> VoiceProfile:
    """Return the profile of a clip, which is given as blocks of mono samples at the model's rate."""
    embedding_sum = np.zeros(embedder.metadata.output_dim)
    window_embeddings: list[Embedding] = []
    for chunk in _chunks(blocks, embedder.metadata.sample_rate):
        features = embedder.features(chunk)
        embedding_sum += len(features) * embedder.embed(features)
        window_embeddings += map(embedder.embed, _speech_windows(features))
    consistency = voice_consistency(np.array(window_embeddings)) if window_embeddings else None
    return VoiceProfile(unit_length(embedding_sum), consistency)


def _chunks(blocks: Iterable[Samples], rate_hz: int) -> Iterator[Samples]:
    min_samples = round(MIN_SECONDS * rate_hz)
    for index, chunk in enumerate(rechunk(blocks, CHUNK_SECONDS * rate_hz)):
        if len(chunk) >= min_samples:
            yield chunk
        elif index == 0:
            yield np.resize(chunk, min_samples)


def _speech_windows(features: Features) -> list[Features]:
    """Return two or more windows that cover all frames but the silent ones, or none if there is too little speech."""
    levels_db = logsumexp(features, axis=1) * 10 / np.log(10)
    speech = features[levels_db > np.quantile(levels_db, LOUD_QUANTILE) - SILENCE_DB]
    if len(speech) < WINDOW_FRAMES:
        return []
    count = max(round(len(speech) / WINDOW_FRAMES), 2)
    length = max(len(speech) // count, MIN_WINDOW_FRAMES)  # So the two windows of a very short clip overlap.
    starts = np.linspace(0, len(speech) - length, count).astype(int)
    return [speech[start : start + length] for start in starts]


def voice_consistency(window_embeddings: NDArray[np.float32]) -> float:
    """Return the lowest cosine similarity between any run of consecutive windows and all the other windows."""
    # Row i is the sum of the windows before window i.
    sums = np.cumsum(np.pad(window_embeddings, ((1, 0), (0, 0))), axis=0, dtype=np.float64)
    # A run that includes the last window need not be tried, because the windows before it are a run too, and it is
    # their complement.
    lowest = 1.0
    for first in range(len(window_embeddings) - 1):
        runs = sums[first + 1 : -1] - sums[first]
        similarities = (unit_length(runs) * unit_length(sums[-1] - runs)).sum(axis=1)
        lowest = min(lowest, float(similarities.min()))
    return lowest
