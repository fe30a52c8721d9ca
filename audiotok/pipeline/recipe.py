"""The recipe: one YAML file, or a dict, that says what to read, compute and write."""

import math
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from audiotok.errors import AudiotokError, format_validation_error
from audiotok.io import files
from audiotok.io.export_overlap import ExportFolder, folder_contains
from audiotok.outputs.exports import parse_export
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.input_overlap import check_no_input_overlap
from audiotok.pipeline.plugin_registrations import isolated_registrations, register_plugin
from audiotok.pipeline.recipe_stages import RecipeStages, parse_stages
from audiotok.recipe import Location, Name, Settings, Share, check_key
from audiotok.recipe.conditions import Where
from audiotok.recipe.filters import FILTERS, Filter
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.source_settings import OneOrMore, Source
from audiotok.runtime.workers.pool import Device
from audiotok.steps.merge.duplicates import DuplicatePolicy
from audiotok.steps.publish.gates import Gates

MAX_RECIPE_BYTES = 1 << 20
MAX_VALUES, MAX_DEPTH = 1_000_000, 64


def _cluster_address(given: str) -> str:
    if not re.fullmatch(r"local|(\w+://)?[^@/\s]+:\d+", given):
        raise ValueError("should be `local`, or a Dask scheduler's address such as tcp://scheduler:8786")
    return given


class Recipe(Settings):
    store: Location
    sources: OneOrMore[Source] = Field(default_factory=list)
    splits: dict[Name, Share] = {"train": 1.0}  # noqa: RUF012
    held_out: dict[Name, Annotated[Where, Field(min_length=1)]] = Field(default_factory=dict)
    loudness: float | None = Field(None, ge=-70, le=-5)  # LUFS
    plugins: OneOrMore[Annotated[Location, AfterValidator(register_plugin)]] = Field(
        default_factory=list
    )  # before what they register
    filters: dict[str, Any] = Field(default_factory=dict)
    duplicates: DuplicatePolicy = "keep"
    gates: Gates = Gates()
    stages: Annotated[dict[str, Any], AfterValidator(parse_stages)] = Field(default_factory=RecipeStages)
    pairs: OneOrMore[PairTable] = Field(default_factory=list)
    exports: OneOrMore[Annotated[SerializeAsAny[Export], BeforeValidator(parse_export)]] = Field(default_factory=list)
    device: Device = "auto"
    workers: PositiveInt | None = None
    cluster: Annotated[str, AfterValidator(_cluster_address)] | None = None
    _folder: str = ""  # at which its relative paths start
    _filter_definitions: dict[str, Filter] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _with_own_plugins(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        with isolated_registrations():
            return validate(given)

    def model_post_init(self, context: Any) -> None:
        self._folder = (context or {}).get("folder", "")
        self._filter_definitions = {name: FILTERS[name] for name in self.filters}

    @property
    def filter_definitions(self) -> dict[str, Filter]:
        """The filters that it names, as its own plug-ins left them."""
        return self._filter_definitions

    @field_validator("splits")
    @classmethod
    def _shares_add_up(cls, splits: dict[str, float]) -> dict[str, float]:
        if not math.isclose(total := sum(splits.values()), 1, abs_tol=0.011):
            raise ValueError(f"the shares add up to {total:g}, not 1")
        return splits

    @field_validator("filters")
    @classmethod
    def _known_filters(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if "plugins" not in info.data:  # one failed, and has said so
            return {}
        settings = {}
        for name, setting in given.items():
            check_key(name, FILTERS)
            try:
                settings[name] = (
                    None if setting is None else TypeAdapter(FILTERS[name].setting).validate_python(setting)
                )
            except ValidationError as error:
                raise ValueError(format_validation_error(error, name)) from None
        return {name: settings[name] for name in FILTERS if settings.get(name) is not None}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        tables = [table for table in self.pairs if table.table]
        if not (self.sources or tables):
            raise ValueError("give `sources` or a table of `pairs`")
        if not self.sources and len(tables) < len(self.pairs):
            raise ValueError("`pairs.mine` with no table mines the clips in `sources`, and there are none")
        built_in = {name: self.filters[name] for name, found in self.filter_definitions.items() if found.is_built_in}
        if built_in.get("min_seconds", 0) > built_in.get("max_seconds", math.inf):
            raise ValueError("filters.min_seconds is over filters.max_seconds")
        if len({table.tokens and (table.tokens.frame_rate, *table.tokens.codebook_sizes) for table in self.pairs}) > 1:
            raise ValueError("all pairs must be audio, or all ready-made tokens of one frame rate and size")
        if len({export.to for export in self.exports}) < len(self.exports):
            raise ValueError("two exports have the same `to`; each needs a folder of its own")
        for export in self.exports:
            if lack := export.lack(self.contents()):
                raise ValueError(f"the {export.format} export needs {lack}")
        return self

    def export_folders(self) -> list[ExportFolder]:
        """Return each export's folder, or raise Overlap if one holds something that this recipe reads."""
        project, keys = (self.store, self._folder or os.getcwd()), self.model_dump()
        folders = []
        for export in self.exports:
            folder = export.export_folder(is_project_folder=any(folder_contains(export.to, uri) for uri in project))
            check_no_input_overlap(folder, keys)
            folders.append(folder)
        return folders

    def contents(self) -> set[str]:
        """What a version of this recipe holds, for the exports to check."""
        present = {
            "clips": self.sources,
            "pairs": self.pairs,
            "tokens": any(table.tokens for table in self.pairs),
            **{settings.kind or name: True for name, settings in self.stages.items()},
        }
        return {name for name, there in present.items() if there}


RecipeLike = str | os.PathLike[str] | Mapping[str, Any]


def to_yaml_types(given: Any) -> Any:
    """A dict as YAML would have given it. A `Path` stays a path, even if it is spelled like a name on the hub."""
    if isinstance(given, Mapping):
        return {key: to_yaml_types(value) for key, value in given.items()}
    if isinstance(given, list | tuple):
        return list(map(to_yaml_types, given))
    return files.absolute(given) if isinstance(given, os.PathLike) else given


def _read(uri: str) -> Any:
    if files.path_type(uri) != "file":
        raise AudiotokError(f"There is no recipe at {uri}.")
    with files.open_read(uri) as file:
        content = file.read(MAX_RECIPE_BYTES + 1)
    if len(content) > MAX_RECIPE_BYTES:
        raise AudiotokError(f"{uri} is over 1 MiB, so it is no recipe. `audiotok init` writes one for a table.")
    try:
        return YAML(typ="safe", pure=True).load(content)  # YAML 1.2: `no` is Norwegian, and a repeated key is an error
    except (RecursionError, TypeError, ValueError) as error:
        raise AudiotokError(f"{uri} is not valid YAML: {error}") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise AudiotokError(
            f"{uri} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}"
        ) from None


def _check_size(given: Any, name: str) -> None:
    """A few aliases can stand for billions of values, or for themselves."""
    level, count = [given], 0
    for _ in range(MAX_DEPTH):
        nested = [it for it in level if isinstance(it, dict | list)]
        if (count := count + sum(map(len, nested))) > MAX_VALUES:
            break
        if not (level := [value for it in nested for value in (it.values() if isinstance(it, dict) else it)]):
            return
    raise AudiotokError(f"{name} is past the limit of {MAX_VALUES:,} values, or of {MAX_DEPTH} levels.")


def load_recipe(recipe: RecipeLike) -> Recipe:
    """A file's relative paths start at its folder, and a dict's at the working folder."""
    if isinstance(recipe, Mapping):
        given, name, folder = to_yaml_types(recipe), "The recipe", os.getcwd()
    else:
        name = files.absolute(recipe)
        given, folder = _read(name), posixpath.dirname(name)
    _check_size(given, name)
    if isinstance(given, dict):  # a key with all of its lines commented out
        given = {key: value for key, value in given.items() if value is not None}
    try:
        return Recipe.model_validate(given, context={"folder": folder})
    except ValidationError as error:
        raise AudiotokError(f"{name}: {format_validation_error(error)}") from None
