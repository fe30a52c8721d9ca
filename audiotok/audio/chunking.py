"""Cut a stream of audio into chunks, so that a model's memory use stays bounded on a long clip.

A stream is an iterable of arrays with time on the first axis. It usually holds samples, but may hold feature vectors.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.errors import BadInput

Samples = NDArray[np.float32]


def rechunk(blocks: Iterable[Samples], size: int) -> Iterator[Samples]:
    """Yield the stream in chunks of exactly `size` samples, whatever its blocks' sizes. The last may be shorter."""
    buffer = np.zeros(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block]) if len(buffer) else block
        full_chunks_end = len(buffer) - len(buffer) % size
        for start in range(0, full_chunks_end, size):
            yield buffer[start : start + size]
        buffer = buffer[full_chunks_end:]
    if len(buffer):
        yield buffer


def context_windows(
    blocks: Iterable[Samples], hop: int, frames: int, context_frames: int
) -> Iterator[tuple[Samples, slice]]:
    """Cut a stream into overlapping windows, for a model whose receptive field is limited.

    Args:
        blocks: The input stream.
        hop: The number of input samples for each frame of the model's output.
        frames: The number of output frames to keep from each window.
        context_frames: How many frames the model sees on each side. Windows get this much overlap on each side.

    Yields:
        `(window, frames_to_keep)`. A window is one chunk of the stream, with the end of the previous chunk before it
        and the start of the next chunk after it. The slice `frames_to_keep` selects the frames of the model's output
        for `window` that are the same as if the model had seen the whole stream. Joined together, these frames cover
        the stream exactly once.
    """
    frames = max(frames, context_frames)  # The context on each side must fit in one neighbouring chunk.
    chunk_samples = frames * hop
    context_samples = context_frames * hop

    chunks = rechunk(blocks, chunk_samples)
    chunk = next(chunks)
    empty = chunk[:0]
    left_context = empty
    for next_chunk in chain(chunks, [empty]):  # The empty chunk marks the end of the stream.
        window = np.concatenate([left_context, chunk, next_chunk[:context_samples]])
        first_frame_to_keep = len(left_context) // hop
        # A short chunk is the stream's last. If all of it fits in the right context, no further window is needed.
        reaches_end = len(next_chunk) < chunk_samples and len(next_chunk) <= context_samples
        if reaches_end:
            yield window, slice(first_frame_to_keep, None)
            return
        yield window, slice(first_frame_to_keep, first_frame_to_keep + frames)
        left_context = chunk[-context_samples:]
        chunk = next_chunk


def run_in_windows(
    blocks: Iterable[Samples], model: Callable[[Samples], NDArray[Any]], hop: int, frames: int, context_frames: int
) -> Iterator[NDArray[Any]]:
    """Run a model on each of a stream's `context_windows`, and yield its output frames without the overlap."""
    for window, frames_to_keep in context_windows(blocks, hop, frames, context_frames):
        yield model(window)[frames_to_keep]


def read_whole_clip(blocks: Iterable[Samples], rate_hz: int, max_seconds: int, model_name: str) -> Samples:
    """Join a stream into one array, for a model that must see a whole clip at once.

    Raises BadInput, with `model_name` in its message, as soon as the clip turns out to be longer than `max_seconds`.
    """
    collected = []
    sample_count = 0
    for block in blocks:
        collected.append(block)
        sample_count += len(block)
        if sample_count > max_seconds * rate_hz:
            raise BadInput(
                "too_long", f"{model_name} takes a clip whole, up to {max_seconds} s. Cut it into spans or windows."
            )
    return np.concatenate(collected)
