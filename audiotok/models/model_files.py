"""One of a model's files, from a folder or from the Hugging Face hub."""

import os
import re
from pathlib import Path

from cachetools import TTLCache, cached

from audiotok.errors import AudiotokError
from audiotok.recipe.hub_names import PathOrName as PathOrName  # it was released under this module
from audiotok.recipe.hub_names import resolve_path_or_name as resolve_path_or_name


class ModelUnavailable(AudiotokError):
    """The model is not there, or the hub refuses it."""


def _is_cached(model: str) -> bool:
    from huggingface_hub import constants

    return any(Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots").glob("*/*"))


@cached(TTLCache(16, ttl=60))
def _hub_answers(model: str) -> bool:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=10)
    except HfHubHTTPError:
        return True
    except Exception:  # noqa: BLE001  its HTTP library, and so the class of a failed connection, differs by release
        return False
    return True


def fetch_model_file(model: str, name: str, revision: str | None) -> Path | None:
    """Give the local path of one of a model's files, or None if the model has no such file."""
    if os.path.isabs(model):
        return Path(model, name) if Path(model, name).is_file() else None

    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        known = hub.try_to_load_from_cache(model, name, revision=revision)
        if known and re.fullmatch(r"[0-9a-f]{40}", revision or ""):  # a commit's files, and its lack of one, are final
            return Path(known) if isinstance(known, str) else None
        if _is_cached(model) and not _hub_answers(model):  # it would try for 23 s, for each file that may be there
            return Path(known) if isinstance(known, str) else None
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


def missing_file_error(model: str, name: str) -> ModelUnavailable:
    if os.path.isabs(model):
        return ModelUnavailable(f"{model} is not a model's folder: it has no {name}.")
    return ModelUnavailable(
        f"The Hugging Face hub does not serve {model}: there is no {name} there or in the local cache. "
        "Check the name and revision, or name a folder that holds the model."
    )


def require_model_file(model: str, name: str, revision: str | None) -> Path:
    if path := fetch_model_file(model, name, revision):
        return path
    raise missing_file_error(model, name)
