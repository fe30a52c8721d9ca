"""Find a model's files, and name them by their content."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_file, digest_of
from audiotok.models.model_files import fetch_model_file, missing_file_error, require_model_file
from audiotok.models.tensors import onnx_data_files, read_nemo_config

ModelConfig = dict[str, Any]
ConfigCheck = Callable[[str, ModelConfig], object]

_SPEECH_TOKENIZERS = tuple(f"speech_tokenizer_v{version}.onnx" for version in (3, 2, 1))
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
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


@dataclass(frozen=True)
class Checkpoint:
    """All that planning needs to know of a model, so that a run with nothing new never opens it."""

    model: str  # a hub name or a folder
    commit: str | None
    file_names: list[str]
    digest: str
    config: ModelConfig  # its `model_type` is transformers', or "nemo", "onnx" or "snac"

    def folder(self) -> Path:
        """Give the folder that holds the files, after downloading any that are not there."""
        paths = [require_model_file(self.model, name, self.commit) for name in self.file_names]
        return _folder_of(paths[0], self.file_names[0])

    def paths(self) -> list[Path]:
        folder = self.folder()
        return [folder / name for name in self.file_names]

    def read_json(self, name: str) -> ModelConfig:
        """One of its files, which it may lack."""
        return _read_config(require_model_file(self.model, name, self.commit) if name in self.file_names else None)


def _folder_of(path: Path, name: str) -> Path:
    return path.parents[name.count("/")]


def _commit_of(model: str, path: Path, name: str) -> str | None:
    return None if os.path.isabs(model) else _folder_of(path, name).name  # the hub's cache has a folder a commit


def _read_config(path: Path | None) -> ModelConfig:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError) as error:
        raise AudiotokError(f"{path} is not a JSON object: {error}") from error


def _digests(model: str, names: list[str], commit: str | None) -> dict[str, str]:
    return {name: digest_file(str(require_model_file(model, name, commit))) for name in names}


def _one_file(model: str, name: str, revision: str | None, beside: ModelConfig, check: ConfigCheck) -> Checkpoint:
    """A model that is one file, such as NeMo's archive or an ONNX graph. `beside` is a config.json next to it."""
    path = require_model_file(model, name, revision)
    commit, names, config = _commit_of(model, path, name), [name], beside
    if path.suffix == ".nemo":
        config = read_nemo_config(path) | {"model_type": "nemo"}
    elif path.suffix == ".onnx":
        config = beside | {"model_type": "onnx"}
        names += [str(Path(name).parent / data) for data in onnx_data_files(path)]
    elif path.suffix != ".safetensors":
        raise AudiotokError(f"{path} is not a model's folder, nor a .nemo, .onnx or .safetensors file.")
    check(str(path) if commit is None else model, config)
    return Checkpoint(model, commit, names, digest_of([*_digests(model, names, commit).values()], beside), config)


def _only_file(model: str, revision: str | None) -> str:
    """Where there is no config to say, look for the usual names. The hub cannot always be listed."""
    usual = (f"{os.path.basename(model)}.nemo", *_SPEECH_TOKENIZERS, "model.onnx")
    found = (
        [name for name in files.list_names(model) if name.endswith((".nemo", ".onnx"))] if os.path.isabs(model) else []
    )
    if len(found) > 1 and len(set(found).intersection(usual)) != 1:
        raise AudiotokError(f"{model} holds several models ({', '.join(found)}). Name the file.")
    if (
        name := found[0]
        if len(found) == 1
        else next((name for name in usual if fetch_model_file(model, name, revision)), None)
    ):
        return name
    raise missing_file_error(model, "config.json, .nemo or .onnx file")


def find_checkpoint(
    model: str, revision: str | None = None, check: ConfigCheck = lambda *_: None, more: Sequence[str] = ()
) -> Checkpoint:
    """Find a model by hub name, folder or file. `check` sees its config before any safetensors are downloaded.

    `more` are files beyond the usual ones, to take if it has them.
    """
    if os.path.isabs(model) and os.path.isfile(model):
        folder, name = os.path.split(model)
        if name not in _WEIGHTS or not fetch_model_file(folder, "config.json", None):
            return _one_file(folder, name, None, _read_config(fetch_model_file(folder, "config.json", None)), check)
        model = folder
    config_path = fetch_model_file(model, "config.json", revision)
    config = _read_config(config_path)
    commit = _commit_of(model, config_path, "config.json") if config_path else revision
    if graph := config.get("source_onnx_file"):  # a wrapper around a graph, which may be in another repository
        if fetch_model_file(model, graph, commit) or not config.get("source_onnx_repo_id"):
            return _one_file(model, graph, commit, config, check)
        return _one_file(config["source_onnx_repo_id"], graph, None, config, check)
    if "vq_strides" in config:  # SNAC's holds only its constructor's arguments
        config = {"model_type": "snac"} | config
    if "model_type" not in config:
        return _one_file(model, _only_file(model, commit), commit, config, check)

    check(model, config)
    weights = next(filter(None, (fetch_model_file(model, name, commit) for name in _WEIGHTS)), None)
    if weights is None:
        raise missing_file_error(model, _WEIGHTS[0])
    names = [
        "config.json",
        weights.name,
        *(name for name in (*_COMPANIONS, *more) if fetch_model_file(model, name, commit)),
    ]
    if weights.suffix == ".json":
        names += sorted(set(_read_config(weights)["weight_map"].values()))
    return Checkpoint(model, commit, names, digest_of(_digests(model, names, commit)), config)


def find_tokenizer(model: str, revision: str | None) -> Checkpoint:
    """A model's text tokenizer, without its weights."""
    first = next(((name, path) for name in _VOCABULARIES if (path := fetch_model_file(model, name, revision))), None)
    if not first:
        raise missing_file_error(model, _VOCABULARIES[0])
    commit = _commit_of(model, first[1], first[0])
    usual = dict.fromkeys(("config.json", "chat_template.jinja", *_VOCABULARIES, *_COMPANIONS))
    names = [name for name in usual if fetch_model_file(model, name, commit)]
    return Checkpoint(model, commit, names, digest_of(_digests(model, names, commit)), {})


def _local_files(model: Path) -> list[str]:
    """Files whose change may mean another model."""
    if model.is_file():
        weights = (".bin", ".data", ".onnx_data", ".safetensors")
        paths = [it for it in model.parent.iterdir() if it == model or it.name == "config.json" or it.suffix in weights]
    else:
        paths = [*model.glob("*"), *model.glob("*/*.onnx")]
    return sorted(str(path) for path in paths if path.is_file())


class ModelPins:
    """The checkpoints that a store has used. A hub model stays on its first commit until `revision` changes."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._new: dict[str, ModelConfig] = {}

    def find(
        self, stage: str, model: str, revision: str | None, find: Callable[[str, str | None], Checkpoint]
    ) -> Checkpoint:
        """Give what `find` gave the first time. Local files are known by their stamps, so they are digested once."""
        local_files = _local_files(Path(model)) if os.path.isabs(model) else []
        stamps = [(path, files.stat(path)) for path in local_files]
        name = f"{stage}-{digest_of(model, revision, stamps)}"
        return Checkpoint(**self.remember(name, lambda: asdict(find(model, revision))))

    def remember(self, name: str, find: Callable[[], ModelConfig]) -> ModelConfig:
        """For anything else that is slow to find out."""
        uri = f"{self._folder}/{name}.json"
        if pinned := self._new.get(uri) or files.read_json_or_empty(uri):
            return dict(pinned)
        self._new[uri] = find()
        return self._new[uri]

    def save(self) -> None:
        for uri, found in self._new.items():
            files.write_json(uri, found)
