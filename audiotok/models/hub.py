"""One of a model's files, from a folder or from the Hugging Face hub."""

import os
from pathlib import Path

from audiotok.errors import AudiotokError


class ModelUnavailable(AudiotokError):
    """The model is not there, or the hub refuses it."""


def fetch(model: str, name: str, revision: str | None) -> Path | None:
    """Give the local path of one of a model's files, or None if the model has no such file."""
    if os.path.isabs(model):
        return Path(model, name) if Path(model, name).is_file() else None

    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        return Path(hub.hf_hub_download(model, name, revision=revision))
    except HFValidationError as error:
        raise ModelUnavailable(f"{model} is neither a model's folder nor a name on the hub.") from error
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = answer.response.status_code if isinstance(answer, HfHubHTTPError) else None
        if status == 404 or hub.is_offline_mode():
            return None
        if status in (401, 403):
            raise ModelUnavailable(
                f"The Hugging Face hub refuses {model} (HTTP {status}). "
                "Check the name, log in with `hf auth login`, or name a folder that holds the model."
            ) from error
        raise ConnectionError(f"Cannot reach the Hugging Face hub for {model}: {answer or error}") from error


def unavailable(model: str, name: str) -> ModelUnavailable:
    if os.path.isabs(model):
        return ModelUnavailable(f"{model} is not a model's folder: it has no {name}.")
    return ModelUnavailable(
        f"The Hugging Face hub does not serve {model}: there is no {name} there or in the local cache. "
        "Check the name and revision, or name a folder that holds the model."
    )


def require(model: str, name: str, revision: str | None) -> Path:
    if path := fetch(model, name, revision):
        return path
    raise unavailable(model, name)
