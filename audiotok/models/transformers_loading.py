"""Load a model with the transformers library, refusing missing weights and running no code from the model's files."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.models.checkpoints import Checkpoint


@contextmanager
def quiet_loading(model: str) -> Iterator[None]:
    """Silence transformers inside the block, and turn a loading error into an AudiotokError that names the model.

    Its warnings are not needed, because we check for missing weights ourselves. A transient error is raised unchanged,
    so that it can be retried.
    """
    from safetensors import SafetensorError
    from transformers.utils import logging

    previous_verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError, pickle.UnpicklingError) as error:
        if _may_be_transient(error):
            raise
        raise AudiotokError(f"Cannot load {model}: {error}") from error
    finally:
        logging.set_verbosity(previous_verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def _may_be_transient(error: Exception) -> bool:
    """Return True for a CUDA error, or for an error of the operating system other than a missing file."""
    errno = getattr(error, "errno", None)
    is_failed_read = errno is not None and errno not in files.NOT_FOUND_ERRNOS
    return is_failed_read or "CUDA" in str(error)


def load_pretrained(checkpoint: Checkpoint, class_name: str, device: str) -> Any:
    """Load a checkpoint with the transformers class `class_name`, in float32 and ready for inference on `device`.

    Raise AudiotokError if the checkpoint lacks a tensor that the model needs.
    """
    import transformers

    folder = checkpoint.folder()
    with quiet_loading(checkpoint.model):
        model_class = getattr(transformers, class_name)
        model, loading_info = model_class.from_pretrained(
            folder, dtype="float32", output_loading_info=True, trust_remote_code=False, weights_only=True
        )
    # We pool a plain text encoder's output by the mean, so it does not need the weights of its pooler.
    missing_tensors = sorted(name for name in loading_info["missing_keys"] if not name.startswith("pooler."))
    if missing_tensors:
        raise AudiotokError(f"The weights of {checkpoint.model} have no tensor {missing_tensors[0]}.")
    return model.to(device).eval().requires_grad_(False)
