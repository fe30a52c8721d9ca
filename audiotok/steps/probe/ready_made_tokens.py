"""The stage that checks tokens made by another program (`.npy` or `.npz` files) and copies them into the store.

A stage is a computation whose results are stored. Its `identity` is the settings that affect those results. A
`BadInput` rejects one file, with a reason and a detail for the user, and does not stop the run.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput, DamagedFile, wrap_parser_errors
from audiotok.io.array_cells import tokens_field
from audiotok.recipe.pair_settings import ReadyMadeTokenSettings
from audiotok.stages.base import Result, Stage

MAX_PLAUSIBLE_TOKENS = 1 << 32  # a file whose header claims this many is damaged


def _bad_tokens(detail: str) -> BadInput:
    return BadInput("bad_tokens", detail)


def _load_array(file: BinaryIO, key: str | None) -> Any:
    """Load a `.npy` file, or the array named `key` from a `.npz` file. An archive of one array needs no key.

    Raise BadInput if the file is damaged or has no such array. Raise MemoryError if an array of a plausible size does
    not fit in memory.
    """
    try:
        with wrap_parser_errors("it", "a NumPy array of numbers"):
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if key is None and len(loaded.files) == 1:
                return loaded[loaded.files[0]]
            if key not in loaded.files:
                raise _bad_tokens(f"set `key` to one of the archive's arrays ({', '.join(loaded.files)}), not {key}")
            return loaded[key]
    except DamagedFile as error:
        cause = error.__cause__  # `wrap_parser_errors` raised DamagedFile from NumPy's own error
        if isinstance(cause, MemoryError):
            # NumPy's MemoryError has the `shape` of the array that it could not allocate.
            requested_tokens = math.prod(getattr(cause, "shape", [0]))
            if requested_tokens < MAX_PLAUSIBLE_TOKENS:
                raise cause from None  # the machine is short of memory, which is transient, and the file may be fine
        raise _bad_tokens(str(error)) from error


class ReadyMadeTokens(Stage[AudioRef]):
    """A stage that reads a file of tokens, with shape [frames, codebooks], in place of encoding audio."""

    kind = "tokens"
    revision = 1

    def __init__(self, settings: ReadyMadeTokenSettings) -> None:
        self._frame_rate_hz = settings.frame_rate
        self._codebook_sizes = settings.codebook_sizes
        self.schema = pa.schema([("frames", pa.int64()), ("seconds", pa.float64()), tokens_field(self._codebook_sizes)])

    def identity(self) -> dict[str, Any]:
        return {"frame_rate_hz": self._frame_rate_hz, "codebook_sizes": self._codebook_sizes}

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Yield each file's tokens with their length in frames and seconds, or the reason for rejecting the file."""
        opener = AudioOpener(batch)
        for reference in batch:
            try:
                with opener.file(reference) as file:
                    tokens = _load_array(file, reference.archive_key)
                    self._check_tokens(tokens)
                yield {"frames": len(tokens), "seconds": len(tokens) / self._frame_rate_hz, "tokens": tokens}
            except BadInput as error:
                yield error

    def _check_tokens(self, tokens: Any) -> None:
        """Raise BadInput unless `tokens` is a non-empty integer array that fits the codebooks."""
        sizes = self._codebook_sizes
        if not isinstance(tokens, np.ndarray) or tokens.dtype.kind not in "iu":
            raise _bad_tokens(f"the type is {getattr(tokens, 'dtype', 'no array')}, not an integer")
        if tokens.ndim != 2 or tokens.shape[1] != len(sizes) or not len(tokens):
            raise _bad_tokens(f"the shape is {list(tokens.shape)}, not [frames, {len(sizes)}]")
        # A token equal to its codebook's size is allowed: it is the padding value, which some programs leave in.
        is_out_of_range = (tokens < 0) | (tokens > np.array(sizes))
        if is_out_of_range.any():
            frame, codebook = np.argwhere(is_out_of_range)[0]
            raise _bad_tokens(f"frame {frame} has {tokens[frame, codebook]} in a codebook of {sizes[codebook]}")
