"""Audio codecs, and how a model's name leads to one."""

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


def _check(model: str, config: ModelConfig) -> None:
    if (model_type := config.get("model_type")) not in BY_MODEL_TYPE:
        what = f"is a {model_type} model, which is not" if model_type else "has no config to say that it is"
        raise AudiotokError(f"{model} {what} one of audiotok's codecs ({', '.join(BY_MODEL_TYPE)}, {BUILT_IN_CODEC}).")


def find_codec_files(model: str, revision: str | None) -> Checkpoint:
    checkpoint = find_checkpoint(model, revision, _check)
    return measure_graph(checkpoint) if checkpoint.config["model_type"] == "onnx" else checkpoint


def find_codec(settings: CodecSettings, pins: ModelPins | None = None) -> Codec:
    """Give the codec with its weights not yet loaded."""
    model, revision = settings.model, settings.revision
    if model == BUILT_IN_CODEC:
        codec: Codec = DMel(settings)
    else:
        checkpoint = (
            pins.find("codec", model, revision, find_codec_files) if pins else find_codec_files(model, revision)
        )
        with wrap_parser_errors(f"The config of {model}", "a codec's"):
            codec = BY_MODEL_TYPE[checkpoint.config["model_type"]](checkpoint, settings)
    if (settings.frontend or settings.codebook_size) and not isinstance(codec, OnnxTokenizer):
        raise AudiotokError(f"frontend and codebook_size are for ONNX tokenizers, and {model} is {codec.kind}.")
    if settings.precision != "float32" and not isinstance(codec, FastEncoderCodec):
        raise AudiotokError(f"precision is for Mimi, NanoCodec, SNAC and Qwen3, and {model} is {codec.kind}.")
    codec.precision = settings.precision
    return codec


def load_codec(
    model: str | os.PathLike[str] = "kyutai/mimi",
    codebooks: int | None = None,
    device: str = "cpu",
    revision: str | None = None,
    **options: Any,
) -> Codec:
    """Load a codec by hub name, folder or file, or the built-in `dmel`. `codebooks` keeps the first so many.

    The codecs on our own encoders also take `precision`. An ONNX tokenizer takes `frontend` and `codebook_size`.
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
    if not made_by.get("model"):
        raise AudiotokError("These tokens were made elsewhere. Name their codec with --model.")
    codec = load_codec(made_by["model"], len(made_by["codebook_sizes"]), revision=made_by["commit"])
    if codec.checkpoint and codec.checkpoint.digest != made_by["weights"]:
        raise AudiotokError(f"{made_by['model']} has changed since it made these tokens.")
    return codec
