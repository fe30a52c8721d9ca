"""Load a model through transformers: strictly, quietly, and from its own classes only."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.models.checkpoints import Checkpoint


@contextmanager
def quiet_loading(model: str) -> Iterator[None]:
    """Name the model in any fault, and hush transformers: we check for ourselves what it would report."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError, pickle.UnpicklingError) as error:
        if getattr(error, "errno", None) not in (None, *files.NOT_FOUND_ERRNOS) or "CUDA" in str(error):  # it may pass
            raise
        raise AudiotokError(f"Cannot load {model}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(checkpoint: Checkpoint, class_name: str, device: str) -> Any:
    import transformers

    folder = checkpoint.folder()
    with quiet_loading(checkpoint.model):
        model, loaded = getattr(transformers, class_name).from_pretrained(
            folder, dtype="float32", output_loading_info=True, trust_remote_code=False, weights_only=True
        )
    # A plain text encoder is pooled by the mean, so it may lack its pooler.
    if missing := sorted(name for name in loaded["missing_keys"] if not name.startswith("pooler.")):
        raise AudiotokError(f"The weights of {checkpoint.model} have no tensor {missing[0]}.")
    return model.to(device).eval().requires_grad_(False)
