"""Audio codecs, and how a model's name leads to one."""

import os
from collections.abc import Callable

from audiotok.checkpoints import Checkpoint, Config, ConfigCheck, find_checkpoint, model_location
from audiotok.codecs.base import Codec
from audiotok.codecs.dmel import DMel
from audiotok.codecs.mimi import Mimi
from audiotok.errors import AudiotokError

BUILT_IN = {"dmel": DMel}
BY_MODEL_TYPE = {"mimi": Mimi}


def check_codec(model: str, config: Config) -> None:
    if (model_type := config.get("model_type")) not in BY_MODEL_TYPE:
        known = ", ".join([*BY_MODEL_TYPE, *BUILT_IN])
        raise AudiotokError(f"{model} is a {model_type} model, which is not one of audiotok's codecs ({known}).")


def find_codec(
    model: str,
    codebooks: int | None,
    revision: str | None,
    find: Callable[[str, str | None, ConfigCheck], Checkpoint] = find_checkpoint,
) -> Codec:
    """Give the codec with its weights not yet loaded."""
    if model in BUILT_IN:
        return BUILT_IN[model](codebooks)
    checkpoint = find(model, revision, check_codec)
    return BY_MODEL_TYPE[checkpoint.config["model_type"]](checkpoint, codebooks)


def load_codec(
    model: str | os.PathLike[str] = "kyutai/mimi",
    codebooks: int | None = None,
    device: str = "cpu",
    revision: str | None = None,
) -> Codec:
    """Load a codec by hub name, from a folder, or the built-in `dmel`. `codebooks` keeps the first so many."""
    codec = find_codec(model_location(model), codebooks, revision)
    codec.load(device)
    return codec
