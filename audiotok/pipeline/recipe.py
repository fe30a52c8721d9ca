"""Read and validate a recipe: the YAML file, or dict, that says what a run reads, computes and writes.

The classes for most of its sections are in `audiotok.recipe`.

Terms:

- A plug-in is a user's Python file that the recipe lists.
- A source is one input that the recipe lists, such as a table or a folder of audio.
- A stage computes one result for each clip or caption, such as a clip's tokens.
- Each item of `pairs` gives preference pairs. It has a `table` of its own, or else mines (ranks and pairs up) the
  sources' clips. With `tokens`, its table lists ready-made tokens in place of audio.
- An export writes the dataset in a trainer's format, to the folder that its `to` names.
"""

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

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]  # the path of a YAML file, or the same content as a dict

MAX_RECIPE_BYTES = 1 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 64
_SPLIT_SUM_TOLERANCE = 0.011  # allows three shares of 0.33


def _check_cluster_address(address: str) -> str:
    """Return the address if it is "local", or HOST:PORT with an optional scheme. Otherwise raise ValueError."""
    if not re.fullmatch(r"local|(\w+://)?[^@/\s]+:\d+", address):
        raise ValueError("should be `local`, or a Dask scheduler's address such as tcp://scheduler:8786")
    return address


class Recipe(Settings):
    """A validated recipe. Each field is a top-level key of the YAML file. Use `load_recipe` to create one."""

    store: Location  # the folder or S3 prefix that holds results and published versions
    sources: OneOrMore[Source] = Field(default_factory=list)
    edits: Location | None = None  # a table that drops, keeps and corrects clips
    splits: dict[Name, Share] = {"train": 1.0}  # noqa: RUF012  pydantic copies the default
    # For each split, the conditions that put a clip in it.
    held_out: dict[Name, Annotated[Where, Field(min_length=1)]] = Field(default_factory=dict)
    loudness: float | None = Field(None, ge=-70, le=-5)  # the target, in LUFS
    # Validating `plugins` runs their files. It must come before `filters`, `stages` and `exports`, which may name what
    # the plug-ins register.
    plugins: OneOrMore[Annotated[Location, AfterValidator(register_plugin)]] = Field(default_factory=list)
    filters: dict[str, Any] = Field(default_factory=dict)
    duplicates: DuplicatePolicy = "keep"
    gates: Gates = Gates()  # limits, such as on rejected rows, past which a run refuses to publish
    stages: Annotated[dict[str, Any], AfterValidator(parse_stages)] = Field(default_factory=RecipeStages)
    pairs: OneOrMore[PairTable] = Field(default_factory=list)
    exports: OneOrMore[Annotated[SerializeAsAny[Export], BeforeValidator(parse_export)]] = Field(default_factory=list)
    device: Device = "auto"
    workers: PositiveInt | None = None  # the number of CPU workers
    cluster: Annotated[str, AfterValidator(_check_cluster_address)] | None = None

    _folder: str = ""  # the folder at which the recipe's relative paths start
    _filter_definitions: dict[str, Filter] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _isolate_plugins(cls, content: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate the recipe, then unregister what its plug-ins registered, so that other recipes do not see it."""
        with isolated_registrations():
            return validate(content)

    def model_post_init(self, context: Any) -> None:
        """Remember the recipe's folder and the definitions of its filters. Pydantic calls this after validation."""
        self._folder = (context or {}).get("folder", "")
        # Keep the filters now, while this recipe's plug-ins are still registered.
        self._filter_definitions = {name: FILTERS[name] for name in self.filters}

    @property
    def filter_definitions(self) -> dict[str, Filter]:
        """Return the definition of each filter that the recipe names, including those from its own plug-ins."""
        return self._filter_definitions

    @field_validator("splits")
    @classmethod
    def _check_shares_add_up(cls, splits: dict[str, float]) -> dict[str, float]:
        total = sum(splits.values())
        if not math.isclose(total, 1, abs_tol=_SPLIT_SUM_TOLERANCE):
            raise ValueError(f"the shares add up to {total:g}, not 1")
        return splits

    @field_validator("filters")
    @classmethod
    def _parse_filters(cls, section: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Validate each filter's setting, drop those that are None, and sort the filters in order of registration."""
        if "plugins" not in info.data:  # a plug-in failed to load, and pydantic already reports that error
            return {}
        setting_by_filter = {}
        for name, setting in section.items():
            check_key(name, FILTERS)  # raises ValueError if no filter has this name
            if setting is None:
                continue
            try:
                setting_by_filter[name] = TypeAdapter(FILTERS[name].setting).validate_python(setting)
            except ValidationError as error:
                raise ValueError(format_validation_error(error, name)) from None
        return {name: setting_by_filter[name] for name in FILTERS if setting_by_filter.get(name) is not None}

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        self._check_has_input()
        self._check_duration_filters()
        self._check_pair_tokens_match()
        self._check_exports()
        return self

    def _check_has_input(self) -> None:
        """Raise ValueError if the recipe has no `sources`, unless it has `pairs` that each have their own table."""
        if self.sources:
            return
        if self.edits:
            raise ValueError("`edits` changes the clips of `sources`, and there are none")
        if not any(pair_source.table for pair_source in self.pairs):
            raise ValueError("give `sources` or a table of `pairs`")
        if not all(pair_source.table for pair_source in self.pairs):
            raise ValueError("`pairs.mine` with no table mines the clips in `sources`, and there are none")

    def _check_duration_filters(self) -> None:
        """Raise ValueError if the built-in filter `min_seconds` is set higher than `max_seconds`."""
        # A plug-in may replace these filters with ones whose settings mean something else.
        built_in_settings = {
            name: self.filters[name] for name, definition in self.filter_definitions.items() if definition.is_built_in
        }
        if built_in_settings.get("min_seconds", 0) > built_in_settings.get("max_seconds", math.inf):
            raise ValueError("filters.min_seconds is over filters.max_seconds")

    def _check_pair_tokens_match(self) -> None:
        """Raise ValueError unless all pairs are audio, or all are ready-made tokens in the same format."""
        token_formats: set[tuple[float, ...] | None] = set()  # None stands for audio
        for pair_source in self.pairs:
            tokens = pair_source.tokens
            token_formats.add((tokens.frame_rate, *tokens.codebook_sizes) if tokens else None)
        if len(token_formats) > 1:
            raise ValueError("all pairs must be audio, or all ready-made tokens of one frame rate and size")

    def _check_exports(self) -> None:
        """Raise ValueError if two exports share a folder, or if an export needs data that the recipe does not make."""
        destinations = {export.to for export in self.exports}
        if len(destinations) < len(self.exports):
            raise ValueError("two exports have the same `to`; each needs a folder of its own")
        for export in self.exports:
            if missing := export.lack(self.contents()):
                raise ValueError(f"the {export.format} export needs {missing}")

    def export_folders(self) -> list[ExportFolder]:
        """Return each export's folder. Raise an error if one of them holds something that this recipe reads."""
        project_paths = (self.store, self._folder or os.getcwd())
        recipe_content = self.model_dump()
        folders = []
        for export in self.exports:
            # A project folder contains the store or the recipe, so it does not belong to the export alone.
            is_project_folder = any(folder_contains(export.to, path) for path in project_paths)
            folder = export.export_folder(is_project_folder=is_project_folder)
            check_no_input_overlap(folder, recipe_content)
            folders.append(folder)
        return folders

    def contents(self) -> set[str]:
        """Return the kinds of data that this recipe produces, so that each export can check that it has what it needs.

        The set holds the kind of each stage, and any of "clips", "pairs" and "tokens" (for ready-made tokens).
        """
        contents = {settings.kind or name for name, settings in self.stages.items()}
        if self.sources:
            contents.add("clips")
        if self.pairs:
            contents.add("pairs")
        if any(pair_source.tokens for pair_source in self.pairs):
            contents.add("tokens")
        return contents


def to_yaml_types(value: Any) -> Any:
    """Convert nested Python values to the types that a YAML parser gives: dicts, lists, and strings for paths.

    A `Path` is made absolute, so that it is not mistaken for a name on the Hugging Face hub.
    """
    if isinstance(value, Mapping):
        return {key: to_yaml_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_yaml_types(item) for item in value]
    if isinstance(value, os.PathLike):
        return files.absolute(value)
    return value


def _read_yaml(uri: str) -> Any:
    """Parse a recipe's file. Raise AudiotokError if it is missing, too large or not valid YAML."""
    if files.path_type(uri) != "file":
        raise AudiotokError(f"There is no recipe at {uri}.")
    with files.open_read(uri) as file:
        content = file.read(MAX_RECIPE_BYTES + 1)
    if len(content) > MAX_RECIPE_BYTES:
        raise AudiotokError(f"{uri} is over 1 MiB, so it is no recipe. `audiotok init` writes one for a table.")

    try:
        # This parser follows YAML 1.2, in which `lang: no` is a string and not False, and a repeated key is an error.
        return YAML(typ="safe", pure=True).load(content)
    except (RecursionError, TypeError, ValueError) as error:
        raise AudiotokError(f"{uri} is not valid YAML: {error}") from None
    except YAMLError as error:
        position = getattr(error, "problem_mark", None)
        at_line = f" at line {position.line + 1}" if position else ""
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise AudiotokError(f"{uri} is not valid YAML{at_line}: {problem}") from None


def _check_size(content: Any, recipe_name: str) -> None:
    """Raise AudiotokError if the parsed recipe has too many values or is nested too deeply.

    A small file can exceed these limits, because a few YAML aliases can expand to billions of values, or form a cycle.
    """
    # Go down one level of nesting at a time. Reaching an empty level within both limits is the only way to pass.
    values_at_depth = [content]
    value_count = 0
    for _ in range(MAX_DEPTH):
        containers = [value for value in values_at_depth if isinstance(value, dict | list)]
        value_count += sum(len(container) for container in containers)
        if value_count > MAX_VALUES:
            break
        values_at_depth = []
        for container in containers:
            values_at_depth.extend(container.values() if isinstance(container, dict) else container)
        if not values_at_depth:
            return
    raise AudiotokError(f"{recipe_name} is past the limit of {MAX_VALUES:,} values, or of {MAX_DEPTH} levels.")


def _join_surrogate_pairs(value: Any) -> Any:
    """Repair the strings of a recipe that a script wrote as JSON.

    JSON escapes a character such as an emoji as two UTF-16 halves, and a YAML parser leaves those apart.
    """
    if isinstance(value, dict):
        return {_join_surrogate_pairs(key): _join_surrogate_pairs(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_join_surrogate_pairs(item) for item in value]
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return value


def load_recipe(recipe: RecipeLike) -> Recipe:
    """Read and validate a recipe from a YAML file or a dict. This runs the recipe's plug-ins.

    Relative paths in a file start at the file's folder. In a dict, they start at the working directory.
    """
    if isinstance(recipe, Mapping):
        recipe_name = "The recipe"
        content = to_yaml_types(recipe)
        folder = os.getcwd()
    else:
        recipe_name = files.absolute(recipe)
        content = _read_yaml(recipe_name)
        folder = posixpath.dirname(recipe_name)
    _check_size(content, recipe_name)
    content = _join_surrogate_pairs(content)

    if isinstance(content, dict):
        # A key is None when all the lines under it are commented out. It then takes its default.
        content = {key: value for key, value in content.items() if value is not None}
    try:
        return Recipe.model_validate(content, context={"folder": folder})
    except ValidationError as error:
        raise AudiotokError(f"{recipe_name}: {format_validation_error(error)}") from None
