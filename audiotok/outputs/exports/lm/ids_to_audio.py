"""Decode the ids that a speech language model generates back into audio.

The model was trained on an `lm` export. That export's layout.json records the codec, and the template that says which
ids stand for which codec tokens.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.write_audio import write_wav
from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.user_values import short_repr
from audiotok.models.codecs import load_codec, load_recorded_codec
from audiotok.outputs.exports.lm.template import Template
from audiotok.outputs.exports.output_folder import read_layout

# This matches what Python prints around the list in `tensor([1, 2], device='cuda:0')` or `array([1, 2])`.
_ARRAY_WRAPPER = re.compile(r"^\s*(tensor|array)\(|(,\s*(device|dtype)=.*)?\)\s*$")
_WORD = re.compile(r"[^\s,\[\]]+")  # anything between spaces, commas and square brackets
_INTEGER = re.compile(r"-?[0-9]{1,18}")  # few enough digits to fit in an int64
_GAP_BETWEEN_LISTS = re.compile(r"\][\s,]*\[")  # the "], [" in "[[1, 2], [3, 4]]"
_NOT_ONE_SEQUENCE = "The ids should be one sequence of whole numbers. Of a batch, pass one row at a time."


@dataclass(frozen=True)
class DecodedSpeech:
    """The result of `decode_ids`."""

    tokens: NDArray[np.int32]  # [frames, codebooks]
    samples: Samples
    rate_hz: int
    fault: str | None  # what was wrong with the sequence, if `salvage` decoded only its start


def _to_id_list(ids: Any) -> list[int]:
    """Convert a list, an array or a tensor to a list of ints. A batch is accepted only if it has a single row."""
    try:
        array = np.asarray(ids.tolist() if hasattr(ids, "tolist") else ids)  # `tolist` also works on a GPU tensor.
    except ValueError:  # The rows have different lengths.
        raise AudiotokError(_NOT_ONE_SEQUENCE) from None
    if array.size == 0:
        return []

    has_integers = array.dtype.kind in "iu"  # signed or unsigned
    is_one_sequence = array.ndim > 0 and array.size == array.shape[-1]  # as in the shapes [n] and [1, n]
    if not (has_integers and is_one_sequence):
        raise AudiotokError(_NOT_ONE_SEQUENCE)
    return list(array.ravel().tolist())


def parse_ids(text: str, name: str) -> list[int]:
    """Parse ids that are written as JSON, as a printed array or tensor, or with commas or spaces between them.

    `name` says where the text came from, for error messages.
    """
    words = _WORD.findall(_ARRAY_WRAPPER.sub("", text))
    for word in words:
        if not _INTEGER.fullmatch(word):
            raise AudiotokError(f"{name} should hold a list of ids, but it has {short_repr(word)}.")
    if _GAP_BETWEEN_LISTS.search(text):
        raise AudiotokError(f"{name} holds several sequences. Decode one at a time.")
    return [int(word) for word in words]


def decode_ids(
    export: str | os.PathLike[str],
    ids: ArrayLike,
    to: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    salvage: bool = False,
) -> DecodedSpeech:
    """Decode a sequence that a model generated into audio.

    Args:
        export: The folder of the `lm` export that the model was trained on.
        ids: One sequence of ids, with or without its prompt.
        to: A WAV file to write the audio to.
        model: The codec to decode with, in place of the one that the export records.
        salvage: If True, decode the complete frames before the first error in a malformed sequence. Otherwise such a
            sequence raises an AudiotokError that says what is wrong with it.
    """
    layout = read_layout(files.absolute(export))
    if layout is None or "template" not in layout:
        raise AudiotokError(f"{export} is not the folder of an lm export.")

    template = Template(**layout["template"])
    tokens, error = template.tokens_in(_to_id_list(ids))  # With an error, these are the complete frames before it.
    frame_count, codebook_count = tokens.shape
    if error and frame_count == 0:
        raise AudiotokError(f"The sequence is malformed: {error}.")
    if error and not salvage:
        raise AudiotokError(
            f"The sequence is malformed: {error}. "
            f"The whole frames before that, {frame_count}, can be decoded with `salvage`."
        )

    codec = load_codec(model, codebook_count) if model else load_recorded_codec(layout["models"][layout["codec"]])
    speech = DecodedSpeech(tokens, codec.decode(tokens), codec.geometry.sample_rate_hz, error)
    if to is not None:
        write_wav(to, speech.samples, speech.rate_hz)
    return speech
