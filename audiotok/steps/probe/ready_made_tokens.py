"""Tokens made elsewhere, checked and taken into the store."""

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

MAX_PLAUSIBLE_TOKENS = 1 << 32


def _bad(detail: str) -> BadInput:
    return BadInput("bad_tokens", detail)


def _load(file: BinaryIO, key: str | None) -> Any:
    try:
        with wrap_parser_errors("it", "a NumPy array of numbers"):
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if key is None and len(loaded.files) == 1:
                return loaded[loaded.files[0]]
            if key not in loaded.files:
                raise _bad(f"set `key` to one of the archive's arrays ({', '.join(loaded.files)}), not {key}")
            return loaded[key]
    except DamagedFile as error:
        if (
            isinstance(cause := error.__cause__, MemoryError)
            and math.prod(getattr(cause, "shape", [0])) < MAX_PLAUSIBLE_TOKENS
        ):
            raise cause from None  # a fault of the moment, and not of the file's header
        raise _bad(str(error)) from error


class ReadyMadeTokens(Stage[AudioRef]):
    kind = "tokens"
    revision = 1

    def __init__(self, settings: ReadyMadeTokenSettings) -> None:
        self._frame_rate_hz = settings.frame_rate
        self._sizes = settings.codebook_sizes
        self.schema = pa.schema([("frames", pa.int64()), ("seconds", pa.float64()), tokens_field(self._sizes)])

    def identity(self) -> dict[str, Any]:
        return {"frame_rate_hz": self._frame_rate_hz, "codebook_sizes": self._sizes}

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        opener = AudioOpener(batch)
        for reference in batch:
            try:
                with opener.file(reference) as file:
                    tokens = self._checked(_load(file, reference.archive_key))
                yield {"frames": len(tokens), "seconds": len(tokens) / self._frame_rate_hz, "tokens": tokens}
            except BadInput as fault:
                yield fault

    def _checked(self, tokens: Any) -> Any:
        if not isinstance(tokens, np.ndarray) or tokens.dtype.kind not in "iu":
            raise _bad(f"the type is {getattr(tokens, 'dtype', 'no array')}, not an integer")
        if tokens.ndim != 2 or tokens.shape[1] != len(self._sizes) or not len(tokens):
            raise _bad(f"the shape is {list(tokens.shape)}, not [frames, {len(self._sizes)}]")
        # A codebook's own size is its pad value, which some makers leave in their files.
        if (wrong := (tokens < 0) | (tokens > np.array(self._sizes))).any():
            frame, codebook = np.argwhere(wrong)[0]
            raise _bad(f"frame {frame} has {tokens[frame, codebook]} in a codebook of {self._sizes[codebook]}")
        return tokens
