"""Get one file of a model, from a local folder or by downloading it from the Hugging Face hub.

In this module, `model` is an absolute path if the model is local, and otherwise a name on the hub.
"""

import os
import re
from pathlib import Path

from cachetools import TTLCache, cached

from audiotok.errors import AudiotokError

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


class ModelUnavailable(AudiotokError):
    """The model does not exist, or the hub refuses access to it."""


def _has_cached_files(model: str) -> bool:
    """Return True if the hub's local cache holds any file of this model."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots")
    return any(snapshots.glob("*/*"))


@cached(TTLCache(16, ttl=60))
def _hub_is_reachable(model: str) -> bool:
    """Return True if the hub answers a request about this model, even with an HTTP error. Cached for 60 s."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=10)
    except HfHubHTTPError:
        return True
    except Exception:  # noqa: BLE001  releases of huggingface_hub raise different classes for a failed connection
        return False
    return True


def _should_use_cache_only(model: str, revision: str | None, is_in_cache: bool) -> bool:
    """Return True if a file should be looked up in the hub's local cache alone, without trying a download.

    `is_in_cache` is True if the cache holds the file, or has recorded that the file does not exist.
    """
    is_commit = _COMMIT_HASH.fullmatch(revision or "")
    if is_in_cache and is_commit:  # a commit's files never change
        return True
    # If the hub is unreachable, a download keeps trying for 23 s, and callers try many optional files.
    return _has_cached_files(model) and not _hub_is_reachable(model)


def _fetch_from_hub(model: str, name: str, revision: str | None) -> Path | None:
    """Return the path of a file in the hub's local cache, downloading it if needed, or None if it does not exist.

    Raise ModelUnavailable if the model's name is invalid or the hub refuses access. Raise ConnectionError for any other
    failed request, except in offline mode, where a file that is not cached counts as not existing.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        # This gives a path, or a marker object if the file is known not to exist, or None if nothing is known.
        cache_entry = hub.try_to_load_from_cache(model, name, revision=revision)
        if _should_use_cache_only(model, revision, is_in_cache=bool(cache_entry)):
            return Path(cache_entry) if isinstance(cache_entry, str) else None
        return Path(hub.hf_hub_download(model, name, revision=revision))
    except HFValidationError as error:
        raise ModelUnavailable(f"{model} is neither a model's folder nor a name on the hub.") from error
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        # LocalEntryNotFoundError means that the download failed and the cache has no copy. Its cause says why.
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status == 404 or hub.is_offline_mode():
            return None
        if status in (401, 403):
            raise ModelUnavailable(
                f"The Hugging Face hub refuses {model} (HTTP {status}). "
                "Check the name, log in with `hf auth login`, or name a folder that holds the model."
            ) from error
        raise ConnectionError(f"Cannot reach the Hugging Face hub for {model}: {cause or error}") from error


def fetch_model_file(model: str, name: str, revision: str | None) -> Path | None:
    """Return the local path of one of a model's files, or None if the model has no such file."""
    if not os.path.isabs(model):
        return _fetch_from_hub(model, name, revision)
    path = Path(model, name)
    return path if path.is_file() else None


def require_model_file(model: str, name: str, revision: str | None) -> Path:
    """Return the local path of one of a model's files, or raise ModelUnavailable if the model has no such file."""
    if path := fetch_model_file(model, name, revision):
        return path
    raise missing_file_error(model, name)


def missing_file_error(model: str, name: str) -> ModelUnavailable:
    """Return the error to raise when a model has no file called `name`."""
    if os.path.isabs(model):
        return ModelUnavailable(f"{model} is not a model's folder: it has no {name}.")
    return ModelUnavailable(
        f"The Hugging Face hub does not serve {model}: there is no {name} there or in the local cache. "
        "Check the name and revision, or name a folder that holds the model."
    )
