"""Find a model's files, in a folder or on the Hugging Face hub, and name them by their content."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from audiotok import files
from audiotok.digests import digest_file, digest_of
from audiotok.errors import AudiotokError
from audiotok.settings import Name, recipe_folder

Config = dict[str, Any]
ConfigCheck = Callable[[str, Config], object]

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_COMPANIONS = (
    "added_tokens.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


class ModelUnavailable(AudiotokError):
    """The model is not there, or the hub refuses it."""


def model_location(model: str | os.PathLike[str], folder: str = "") -> str:
    """Give an absolute path, unless the model is spelled like a hub name and no such model folder exists."""
    path = files.absolute(model, folder)
    is_name = isinstance(model, str) and _HUB_NAME.fullmatch(model) and not os.path.isfile(f"{path}/config.json")
    return str(model) if is_name else path


def _folder_or_name(given: str, info: ValidationInfo) -> str:
    path = files.absolute(given, recipe_folder(info))
    return given if _HUB_NAME.fullmatch(given) and not os.path.isdir(path) else path


ModelLocation = Annotated[Name, AfterValidator(lambda model, info: model_location(model, recipe_folder(info)))]
FolderOrName = Annotated[Name, AfterValidator(_folder_or_name)]


def _fetch(model: str, name: str, revision: str | None) -> Path | None:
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


def _unavailable(model: str, name: str) -> ModelUnavailable:
    if os.path.isabs(model):
        return ModelUnavailable(f"{model} is not a model's folder: it has no {name}.")
    return ModelUnavailable(
        f"The Hugging Face hub does not serve {model}: there is no {name} there or in the local cache. "
        "Check the name and revision, or name a folder that holds the model."
    )


def _require(model: str, name: str, revision: str | None) -> Path:
    if path := _fetch(model, name, revision):
        return path
    raise _unavailable(model, name)


def _read_config(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise AudiotokError(f"{path} is not a JSON object: {error}") from error


@dataclass(frozen=True)
class Checkpoint:
    """All that planning needs to know of a model, so that a run with nothing new never opens it."""

    model: str  # a hub name or an absolute path
    commit: str | None
    file_names: list[str]
    digest: str
    config: Config

    def folder(self) -> Path:
        """Give the folder that holds the files, after downloading any that are not there."""
        paths = [_require(self.model, name, self.commit) for name in self.file_names]
        return paths[0].parent


def find_checkpoint(model: str, revision: str | None, check: ConfigCheck) -> Checkpoint:
    """Find a model. `check` sees its config first, so that one we cannot run is refused before it is downloaded."""
    config_path = _require(model, "config.json", revision)
    config = _read_config(config_path)
    check(model, config)
    commit = None if os.path.isabs(model) else config_path.parent.name
    weights = next(filter(None, (_fetch(model, name, commit) for name in _WEIGHTS)), None)
    if weights is None:
        raise _unavailable(model, _WEIGHTS[0])
    names = ["config.json", weights.name, *(name for name in _COMPANIONS if _fetch(model, name, commit))]
    if weights.suffix == ".json":
        names += sorted(set(_read_config(weights)["weight_map"].values()))
    digest = digest_of({name: digest_file(str(_require(model, name, commit))) for name in names})
    return Checkpoint(model, commit, names, digest, config)


class Pins:
    """The checkpoints that a store has used. A hub model stays on its first commit until `revision` changes."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._new: dict[str, Checkpoint] = {}

    def find(self, model: str, revision: str | None, check: ConfigCheck) -> Checkpoint:
        local_files = sorted(str(path) for path in Path(model).glob("*") if path.is_file()) if model[0] == "/" else []
        uri = f"{self._folder}/{digest_of(model, revision, [(path, files.stamp(path)) for path in local_files])}.json"
        if pinned := files.read_json(uri):
            check(model, pinned["config"])
            return Checkpoint(**pinned)
        if uri not in self._new:
            self._new[uri] = find_checkpoint(model, revision, check)
        return self._new[uri]

    def save(self) -> None:
        for uri, checkpoint in self._new.items():
            files.write_json(uri, asdict(checkpoint))
