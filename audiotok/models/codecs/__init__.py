"""Audio codecs, which turn audio into tokens. This file finds and loads the codec for a model's name.

`base.py` has the contract that every codec follows.

A *checkpoint* describes a model's files: their names, a digest (hash) of their content, and the model's config. A
*store* is the folder where audiotok keeps its results.
"""

import logging
import os
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from audiotok.errors import AudiotokError, format_validation_error, wrap_parser_errors
from audiotok.models.checkpoints import Checkpoint, ModelConfig, ModelPins, find_checkpoint
from audiotok.models.codecs.base import Codec, CodecSettings, FastEncoderCodec
from audiotok.models.codecs.dmel import DMel
from audiotok.models.codecs.mimi import Mimi
from audiotok.models.codecs.nano import NanoCodec
from audiotok.models.codecs.onnx import OnnxTokenizer, measure_graph
from audiotok.models.codecs.qwen3 import Qwen3Tokenizer
from audiotok.models.codecs.snac import Snac
from audiotok.models.codecs.transformers_codecs import Dac, Encodec, Xcodec
from audiotok.recipe.hub_names import BUILT_IN_CODEC, resolve_path_or_name

# The codec class for each `model_type` in a checkpoint's config. A plug-in registers its codec by adding an entry.
BY_MODEL_TYPE: dict[str, Callable[[Checkpoint, CodecSettings], Codec]] = {
    "dac": Dac,
    "encodec": Encodec,
    "mimi": Mimi,
    "nemo": NanoCodec,
    "onnx": OnnxTokenizer,
    "qwen3_tts_tokenizer_12hz": Qwen3Tokenizer,
    "snac": Snac,
    "xcodec": Xcodec,
}


def _check_is_codec(model: str, config: ModelConfig) -> None:
    """Raise AudiotokError unless the model's config names a type of codec that is registered."""
    model_type = config.get("model_type")
    if model_type in BY_MODEL_TYPE:
        return
    known_codecs = ", ".join([*BY_MODEL_TYPE, BUILT_IN_CODEC])
    if model_type:
        raise AudiotokError(f"{model} is a {model_type} model, which is not one of audiotok's codecs ({known_codecs}).")
    raise AudiotokError(f"{model} has no config to say that it is one of audiotok's codecs ({known_codecs}).")


def find_codec_files(model: str, revision: str | None) -> Checkpoint:
    """Find a codec's checkpoint by hub name or path. An ONNX graph is also run once, to measure its token rate."""
    checkpoint = find_checkpoint(model, revision, _check_is_codec)
    if checkpoint.config["model_type"] == "onnx":
        return measure_graph(checkpoint)
    return checkpoint


def find_codec(settings: CodecSettings, pins: ModelPins | None = None) -> Codec:
    """Return the codec that the settings describe, without loading its weights.

    `pins` is a store's record of the checkpoints that earlier runs found. With it, a known model needs no hub access.

    Raise AudiotokError if the settings use an option that this kind of codec does not have.
    """
    codec = _create_codec(settings, pins)
    model = settings.model
    if (settings.frontend or settings.codebook_size) and not isinstance(codec, OnnxTokenizer):
        raise AudiotokError(f"frontend and codebook_size are for ONNX tokenizers, and {model} is {codec.kind}.")
    if settings.precision != "float32" and not isinstance(codec, FastEncoderCodec):
        raise AudiotokError(f"precision is for Mimi, NanoCodec, SNAC and Qwen3, and {model} is {codec.kind}.")
    codec.precision = settings.precision
    return codec


def _create_codec(settings: CodecSettings, pins: ModelPins | None) -> Codec:
    """Find the model's checkpoint, and construct the codec class that is registered for its type."""
    if settings.model == BUILT_IN_CODEC:
        return DMel(settings)
    if pins:
        checkpoint = pins.find("codec", settings.model, settings.revision, find_codec_files)
    else:
        checkpoint = find_codec_files(settings.model, settings.revision)
    with wrap_parser_errors(f"The config of {settings.model}", "a codec's"):
        codec_class = BY_MODEL_TYPE[checkpoint.config["model_type"]]
        return codec_class(checkpoint, settings)


def load_codec(
    model: str | os.PathLike[str] = "kyutai/mimi",
    codebooks: int | None = None,
    device: str = "cpu",
    revision: str | None = None,
    **options: Any,
) -> Codec:
    """Load a codec, ready for `encode` and `decode`.

    Args:
        model: A name on the Hugging Face hub, a folder, a file, or "dmel" for the built-in codec.
        codebooks: How many of the first codebooks to keep. The default is all of them.
        device: A torch device, such as "cpu" or "cuda".
        revision: The model's branch, tag or commit on the hub.
        **options: Mimi, NanoCodec, SNAC and Qwen3 take `precision`. ONNX tokenizers take `frontend` and
            `codebook_size`.
    """
    try:
        settings = CodecSettings(model=resolve_path_or_name(model), codebooks=codebooks, revision=revision, **options)
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error)) from None
    codec = find_codec(settings)
    codec.load(str(device))
    for warning in codec.warnings:
        logging.getLogger("audiotok").warning(warning)
    return codec


def load_recorded_codec(made_by: dict[str, Any]) -> Codec:
    """Load the codec that made some stored tokens, and check that its weights have not changed since.

    `made_by` is the description of the codec that was saved with the tokens. These keys are read: `model` (a hub name
    or a path), `commit` (on the hub), `codebook_sizes` (a list) and `weights` (the digest of the model's files).
    """
    if not made_by.get("model"):
        raise AudiotokError("These tokens were made elsewhere. Name their codec with --model.")
    codec = load_codec(made_by["model"], codebooks=len(made_by["codebook_sizes"]), revision=made_by["commit"])
    if codec.checkpoint and codec.checkpoint.digest != made_by["weights"]:
        raise AudiotokError(f"{made_by['model']} has changed since it made these tokens.")
    return codec
