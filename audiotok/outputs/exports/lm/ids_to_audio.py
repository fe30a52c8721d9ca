"""From the ids that a model generates back to sound."""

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


@dataclass(frozen=True)
class DecodedSpeech:
    tokens: NDArray[np.int32]  # [frames, codebooks]
    samples: Samples
    rate_hz: int
    fault: str | None  # of a sequence that was salvaged


def _as_list(ids: Any) -> list[int]:
    try:
        array = np.asarray(ids.tolist() if hasattr(ids, "tolist") else ids)  # which takes a tensor off its GPU
    except ValueError:
        array = np.zeros((2, 2))
    if array.size and (array.dtype.kind not in "iu" or array.ndim == 0 or array.size != array.shape[-1]):
        raise AudiotokError("The ids should be one sequence of whole numbers. Of a batch, pass one row at a time.")
    return list(array.ravel().tolist())


def parse_ids(text: str, name: str) -> list[int]:
    """As JSON or as Python prints them, or parted by commas or spaces."""
    words = re.findall(r"[^\s,\[\]]+", re.sub(r"^\s*(tensor|array)\(|(,\s*(device|dtype)=.*)?\)\s*$", "", text))
    if stray := next((word for word in words if not re.fullmatch(r"-?[0-9]{1,18}", word)), None):
        raise AudiotokError(f"{name} should hold a list of ids, but it has {short_repr(stray)}.")
    if re.search(r"\][\s,]*\[", text):
        raise AudiotokError(f"{name} holds several sequences. Decode one at a time.")
    return list(map(int, words))


def decode_ids(
    export: str | os.PathLike[str],
    ids: ArrayLike,
    to: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    salvage: bool = False,
) -> DecodedSpeech:
    """Decode what a model generated, with or without its prompt, by the `lm` export that it was trained on.

    `to` is a WAV file to write. `model` is the codec, if not the one on record. A malformed sequence is an error that
    says what is wrong with it. With `salvage`, the whole frames before the fault are decoded.
    """
    if "template" not in (layout := read_layout(files.absolute(export)) or {}):
        raise AudiotokError(f"{export} is not the folder of an lm export.")
    tokens, fault = Template(**layout["template"]).tokens_in(_as_list(ids))
    if fault and not (salvage and len(tokens)):
        way_out = f" The whole frames before that, {len(tokens)}, can be decoded with `salvage`." * bool(len(tokens))
        raise AudiotokError(f"The sequence is malformed: {fault}.{way_out}")
    codec = load_codec(model, tokens.shape[1]) if model else load_recorded_codec(layout["models"][layout["codec"]])
    spoken = DecodedSpeech(tokens, codec.decode(tokens), codec.geometry.sample_rate_hz, fault)
    if to is not None:
        write_wav(to, spoken.samples, spoken.rate_hz)
    return spoken
