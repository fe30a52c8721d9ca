"""Find a model's files in a local folder or on the Hugging Face hub, and compute a digest (hash) of their content.

In this module, `model` is an absolute path if the model is local, and otherwise a name on the hub such as
"kyutai/mimi". `revision` is a branch, tag or commit on the hub.

A *checkpoint* is a description of a model's files. A *store* is the folder where audiotok keeps its results, and a
*recipe* is the user's YAML file.
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_file, digest_of
from audiotok.models.model_files import fetch_model_file, missing_file_error, require_model_file
from audiotok.models.tensors import onnx_data_files, read_nemo_config

ModelConfig = dict[str, Any]
ConfigCheck = Callable[[str, ModelConfig], object]  # takes a model's name and config, and raises if it is unsuitable

_CONFIG_FILE = "config.json"
_SPEECH_TOKENIZER_FILES = ("speech_tokenizer_v3.onnx", "speech_tokenizer_v2.onnx", "speech_tokenizer_v1.onnx")
# These are in order of preference. An index file lists the weight files of a model that is split over several.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (".bin", ".data", ".onnx_data", ".safetensors")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_PREPROCESSING_FILES = (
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
    """A description of a model's files. It is enough to plan a run, so a run with nothing new never opens them."""

    model: str  # a name on the hub, or a local folder
    commit: str | None  # None for a local model
    file_names: list[str]  # relative to the model's folder
    digest: str  # a hash of the content of those files
    config: ModelConfig  # its "model_type" is one that transformers defines, or "nemo", "onnx" or "snac"

    def folder(self) -> Path:
        """Download any of the model's files that are missing, and return the local folder that holds them."""
        paths = [require_model_file(self.model, name, self.commit) for name in self.file_names]
        return _model_folder(paths[0], self.file_names[0])

    def paths(self) -> list[Path]:
        """Download any of the model's files that are missing, and return their local paths."""
        folder = self.folder()
        return [folder / name for name in self.file_names]

    def read_json(self, name: str) -> ModelConfig:
        """Return the content of one of the model's JSON files, or an empty dict if the model has no such file."""
        if name not in self.file_names:
            return {}
        return _read_json_object(require_model_file(self.model, name, self.commit))


def _model_folder(path: Path, file_name: str) -> Path:
    """Return a model's folder, given the path of one of its files and that file's name relative to the folder."""
    # For example, "/models/a/onnx/model.onnx" and "onnx/model.onnx" give "/models/a".
    return path.parents[file_name.count("/")]


def _commit_of(model: str, path: Path, file_name: str) -> str | None:
    """Return the commit from which the file `file_name` was downloaded to `path`, or None for a local model."""
    if os.path.isabs(model):
        return None
    return _model_folder(path, file_name).name  # the hub's cache names each snapshot's folder after its commit


def _read_json_object(path: Path | None) -> ModelConfig:
    """Return the JSON object in a file, or an empty dict if `path` is None."""
    if path is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise AudiotokError(f"{path} is not a JSON object: {error}") from error


def _digest_files(model: str, file_names: list[str], commit: str | None) -> dict[str, str]:
    """Return a dict from each file's name to its digest. Download the files first if necessary."""
    digests = {}
    for name in file_names:
        path = require_model_file(model, name, commit)
        digests[name] = digest_file(str(path))
    return digests


def _existing_files(model: str, file_names: Iterable[str], revision: str | None) -> list[str]:
    """Download the named files that the model has, and return their names."""
    return [name for name in file_names if fetch_model_file(model, name, revision)]


def _fetch_first(model: str, file_names: Iterable[str], revision: str | None) -> tuple[str, Path] | None:
    """Return the name and local path of the first of these files that the model has, or None if it has none."""
    for name in file_names:
        if path := fetch_model_file(model, name, revision):
            return name, path
    return None


def _accept_any_config(_model: str, _config: ModelConfig) -> None:
    """Do nothing. This is the default `check` of `find_checkpoint`."""
    pass


def find_checkpoint(
    model: str, revision: str | None = None, check: ConfigCheck = _accept_any_config, more: Sequence[str] = ()
) -> Checkpoint:
    """Find a model by its name on the hub, its folder or its file, then download and hash its files.

    `check(model, config)` may raise to refuse the model. It is called before any safetensors file is downloaded.
    `more` names further files to include if the model has them.

    The model's config.json decides which files belong to it: the ONNX graph that the config points to, a single .nemo
    or .onnx file if the config names no model type, or otherwise the usual files of a transformers model.
    """
    if os.path.isabs(model) and os.path.isfile(model):
        folder, file_name = os.path.split(model)
        config_path = fetch_model_file(folder, _CONFIG_FILE, None)
        if file_name not in _WEIGHT_FILES or not config_path:
            return _single_file_checkpoint(folder, file_name, None, _read_json_object(config_path), check)
        model = folder  # the user named the weights of a transformers model, which needs its whole folder

    config_path = fetch_model_file(model, _CONFIG_FILE, revision)
    config = _read_json_object(config_path)
    commit = _commit_of(model, config_path, _CONFIG_FILE) if config_path else revision

    if config.get("source_onnx_file"):
        return _wrapped_onnx_checkpoint(model, commit, config, check)
    if "vq_strides" in config:  # SNAC's config holds only its constructor's arguments, and no model_type
        config = {"model_type": "snac"} | config
    if "model_type" not in config:
        file_name = _guess_model_file(model, commit)
        return _single_file_checkpoint(model, file_name, commit, config, check)

    check(model, config)
    return _transformers_checkpoint(model, commit, config, more)


def _transformers_checkpoint(
    model: str, commit: str | None, config: ModelConfig, extra_files: Sequence[str]
) -> Checkpoint:
    """Describe a model in the layout of transformers: a config.json, weights, and any preprocessing files."""
    weights_file = _fetch_first(model, _WEIGHT_FILES, commit)
    if weights_file is None:
        raise missing_file_error(model, _WEIGHT_FILES[0])
    _, weights_path = weights_file

    optional_names = _existing_files(model, (*_PREPROCESSING_FILES, *extra_files), commit)
    file_names = [_CONFIG_FILE, weights_path.name, *optional_names]
    if weights_path.suffix == ".json":  # The weights are split over several files, which this index lists.
        file_name_by_tensor = _read_json_object(weights_path)["weight_map"]
        file_names += sorted(set(file_name_by_tensor.values()))
    digest = digest_of(_digest_files(model, file_names, commit))
    return Checkpoint(model, commit, file_names, digest, config)


def _wrapped_onnx_checkpoint(model: str, commit: str | None, config: ModelConfig, check: ConfigCheck) -> Checkpoint:
    """Describe the ONNX graph that a wrapper model's config points to. The graph may be in another repository.

    A *wrapper* is a model whose config.json names an ONNX file in `source_onnx_file`. The wrapper's own copy of that
    file is preferred to the copy in the repository `source_onnx_repo_id`.
    """
    graph_name = config["source_onnx_file"]
    source_repository = config.get("source_onnx_repo_id")
    if fetch_model_file(model, graph_name, commit) or not source_repository:
        return _single_file_checkpoint(model, graph_name, commit, config, check)
    return _single_file_checkpoint(source_repository, graph_name, None, config, check)


def _single_file_checkpoint(
    model: str, file_name: str, revision: str | None, json_config: ModelConfig, check: ConfigCheck
) -> Checkpoint:
    """Describe a model that is one file: a NeMo archive, a safetensors file, or an ONNX graph with its data files.

    `json_config` is the content of the config.json next to the file, or an empty dict.
    """
    path = require_model_file(model, file_name, revision)
    commit = _commit_of(model, path, file_name)
    file_names = [file_name]
    if path.suffix == ".nemo":
        config = read_nemo_config(path) | {"model_type": "nemo"}
    elif path.suffix == ".onnx":
        config = json_config | {"model_type": "onnx"}
        file_names += [str(Path(file_name).parent / data_name) for data_name in onnx_data_files(path)]
    elif path.suffix == ".safetensors":
        config = json_config
    else:
        raise AudiotokError(f"{path} is not a model's folder, nor a .nemo, .onnx or .safetensors file.")

    name_for_messages = str(path) if commit is None else model
    check(name_for_messages, config)
    file_digests = list(_digest_files(model, file_names, commit).values())
    return Checkpoint(model, commit, file_names, digest_of(file_digests, json_config), config)


def find_graph_checkpoint(model: str, file_name: str, revision: str | None) -> Checkpoint:
    """Describe one ONNX file of a folder or a repository, whatever other files are beside it."""
    return _single_file_checkpoint(model, file_name, revision, {}, _accept_any_config)


def _guess_model_file(model: str, revision: str | None) -> str:
    """Return the name of the .nemo or .onnx file of a model whose config.json is missing or has no model_type.

    A local folder is listed. The hub cannot always be listed, so the usual file names are tried there.
    """
    usual_names = (f"{os.path.basename(model)}.nemo", *_SPEECH_TOKENIZER_FILES, "model.onnx")
    if os.path.isabs(model):
        candidates = [name for name in files.list_names(model) if name.endswith((".nemo", ".onnx"))]
        if len(candidates) == 1:
            return candidates[0]
        usual_candidates = set(candidates).intersection(usual_names)
        if candidates and len(usual_candidates) != 1:
            raise AudiotokError(f"{model} holds several models ({', '.join(candidates)}). Name the file.")

    name_and_path = _fetch_first(model, usual_names, revision)
    if name_and_path is None:
        raise missing_file_error(model, "config.json, .nemo or .onnx file")
    name, _ = name_and_path
    return name


def find_tokenizer(model: str, revision: str | None) -> Checkpoint:
    """Download and hash the files of a model's text tokenizer, without the model's weights."""
    vocabulary = _fetch_first(model, _VOCABULARY_FILES, revision)
    if vocabulary is None:
        raise missing_file_error(model, _VOCABULARY_FILES[0])
    vocabulary_name, vocabulary_path = vocabulary
    commit = _commit_of(model, vocabulary_path, vocabulary_name)

    candidates = (_CONFIG_FILE, "chat_template.jinja", *_VOCABULARY_FILES, *_PREPROCESSING_FILES)
    unique_candidates = dict.fromkeys(candidates)
    names = _existing_files(model, unique_candidates, commit)
    digest = digest_of(_digest_files(model, names, commit))
    return Checkpoint(model, commit, names, digest, {})


def _files_to_watch(model: Path) -> list[str]:
    """Return the paths of the files in which a change may mean that a local model has changed.

    For a model that is one file, these are that file and any config or weight files beside it. For a folder, these are
    the files directly in it and the ONNX files one level below.
    """
    if model.is_file():
        paths = [
            path
            for path in model.parent.iterdir()
            if path == model or path.name == _CONFIG_FILE or path.suffix in _WEIGHT_SUFFIXES
        ]
    else:
        paths = [*model.glob("*"), *model.glob("*/*.onnx")]
    return sorted(str(path) for path in paths if path.is_file())


class ModelPins:
    """A cache of the checkpoints that a store has used, kept as JSON files in one of the store's folders.

    It pins a model from the hub to the commit that was first used, until the recipe's `revision` changes. It also saves
    later runs from contacting the hub and from hashing the weights again.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._new_entries: dict[str, ModelConfig] = {}  # by the URI to which `save` writes each

    def find(
        self, stage: str, model: str, revision: str | None, find: Callable[[str, str | None], Checkpoint]
    ) -> Checkpoint:
        """Return the checkpoint that is pinned for this kind of stage, or call `find(model, revision)` and pin that.

        A local model is looked up again when the size or modification time of one of its files changes.
        """
        local_paths = _files_to_watch(Path(model)) if os.path.isabs(model) else []
        file_stats = [(path, files.stat(path)) for path in local_paths]
        cache_key = f"{stage}-{digest_of(model, revision, file_stats)}"
        checkpoint_fields = self.remember(cache_key, lambda: asdict(find(model, revision)))
        return Checkpoint(**checkpoint_fields)

    def remember(self, name: str, find: Callable[[], ModelConfig]) -> ModelConfig:
        """Return the dict that is cached under `name`, or call `find()` and cache its result.

        Use this for anything that is slow to find out and that JSON can hold.
        """
        uri = f"{self._folder}/{name}.json"
        cached = self._new_entries.get(uri) or self._read_if_intact(uri)
        if cached:
            return dict(cached)
        self._new_entries[uri] = find()
        return self._new_entries[uri]

    def save(self) -> None:
        """Write the new entries to the store. Until this is called, they exist only in memory."""
        for uri, entry in self._new_entries.items():
            # The digest has a file of its own, because earlier releases would read an extra key as part of the entry.
            # The round trip through JSON makes it the digest of what a later run will read.
            files.write_json(f"{uri}.digest", {"digest": digest_of(json.loads(json.dumps(entry)))})
            files.write_json(uri, entry)

    @staticmethod
    def _read_if_intact(uri: str) -> ModelConfig:
        """Return an entry, or an empty dict if it is missing or damaged. One that has no digest is trusted."""
        entry = files.read_json_or_empty(uri)
        digest = files.read_json_or_empty(f"{uri}.digest").get("digest") if entry else None
        return entry if digest in (None, digest_of(entry)) else {}
