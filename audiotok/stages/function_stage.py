"""Turn a user's function `function(samples, **settings)` into a stage.

The function returns a dict of columns for one clip. Its keyword parameters become the stage's keys in the recipe.
Column types are strings such as "float" for a scalar, or "float32[2]" for an array with two dimensions.

A *stage* computes one *result*, a dict of column values, for each clip. Results are stored under the stage's
*fingerprint*, a hash that includes its `identity()`. A *recipe* is the user's YAML file. A *settings class* is the
pydantic model that validates a stage's keys in the recipe, and builds the stage.
"""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, ClassVar, cast

import numpy as np
import pyarrow as pa
from pydantic import ConfigDict, Field, create_model

from audiotok.audio.chunking import Samples
from audiotok.audio.references import AudioRef
from audiotok.errors import AudiotokError, BadInput
from audiotok.models.checkpoints import ModelPins
from audiotok.recipe.user_code import function_source
from audiotok.stages.base import AudioStage, Result, Stage, StageSettings
from audiotok.stages.function_columns import (
    SCALAR_TYPES,
    column_field,
    convert_to_column_type,
    infer_column_type,
    is_storable_type,
)

DEFAULT_RATE_HZ = 16_000
MAX_SECONDS = 3600  # the function receives a whole clip in one array
TRIAL_SECONDS = 3  # the length of the synthetic audio that is used to infer the columns

# Exports assume that columns with these names come from the built-in stages.
_BUILT_IN_COLUMNS = ("tokens", "mel", "text_seq", "text_pool")
_DECLARE_COLUMNS_ADVICE = "Say what it gives, as in register_stage(..., columns={'pitch_hz': float})."


def _synthetic_audio(rate_hz: int) -> Samples:
    """Return a voice-like test signal: a 140 Hz sawtooth that swells three times a second, plus faint noise."""
    seconds = np.arange(TRIAL_SECONDS * rate_hz) / rate_hz
    sawtooth = seconds * 140 % 1 - 0.5
    envelope = 0.4 + 0.3 * np.sin(2 * np.pi * 3 * seconds)
    noise = np.random.default_rng(0).normal(0, 0.005, len(seconds))
    return (sawtooth * envelope + noise).astype(np.float32)


class FunctionStage(AudioStage):
    """A stage that calls a user's function on each clip. Call `set_column_types` before using it."""

    longest_seconds = MAX_SECONDS

    def __init__(
        self,
        kind: str,
        function: Callable[..., Any],
        source: str,
        rate_hz: int,
        revision: int | str,
        settings: dict[str, Any],
    ) -> None:
        """Wrap `function`. `source` is its source code, and `settings` are the keyword arguments to call it with."""
        self.kind = kind
        self.rate_hz = rate_hz
        self.revision = revision
        self.function = function
        self._source_code = source
        self._settings = settings

    def description(self) -> dict[str, Any]:
        """Return the sample rate and the keyword arguments as JSON values, which are saved with the dataset."""
        json_settings = json.loads(json.dumps(self._settings, default=str))  # other objects become strings
        return {"rate_hz": self.rate_hz, "settings": json_settings}

    def identity(self) -> dict[str, Any]:
        """Return all that affects the results: the function's source code, the sample rate and the arguments."""
        return {"source": self._source_code, **self.description()}

    def set_column_types(self, column_types: dict[str, str]) -> None:
        """Set the stage's schema from a dict that maps each column's name to its type.

        Raise AudiotokError if a name belongs to a built-in stage's column.
        """
        for name in column_types:
            if name in _BUILT_IN_COLUMNS:
                raise AudiotokError(
                    f"The stage {self.kind} gives a column '{name}', which exports would take for a built-in stage's. "
                    f"Rename it, as to {self.kind}_{name}."
                )
        self._column_types = column_types
        self.schema = pa.schema([column_field(name, column_type) for name, column_type in column_types.items()])

    def infer_column_types(self) -> dict[str, str]:
        """Call the function once on synthetic audio, and return the type of each column that it gives."""
        samples = _synthetic_audio(self.rate_hz)
        try:
            result = self._call_function(samples, "a made-up sound, which was to show its columns")
        except BadInput as rejection:
            raise AudiotokError(
                f"The stage {self.kind} rejected a made-up sound ({rejection}). {_DECLARE_COLUMNS_ADVICE}"
            ) from rejection

        column_types = {name: infer_column_type(value) for name, value in result.items()}
        for name, column_type in column_types.items():
            if not is_storable_type(column_type):
                raise AudiotokError(
                    f"The stage {self.kind} gave a {column_type} for {name}, not a number, text or an array."
                )
        return column_types

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Call the user's function on each whole clip. Yield its columns in their types, or why it is rejected."""
        for reference, blocks in zip(batch, self.clips(batch), strict=True):
            try:
                samples = np.concatenate(list(blocks))
                result = self._call_function(samples, reference.uri)
                yield self._convert_result(result, reference.uri)
            except BadInput as rejection:
                yield rejection

    def _call_function(self, samples: Samples, clip_name: str) -> Result:
        """Call the user's function and return its dict. `clip_name` is used in error messages.

        Raise AudiotokError, which stops the run, if the function has a bug or does not return a dict of columns.
        """
        try:
            result = self.function(samples, **self._settings)
        except (BadInput, MemoryError, OSError):  # a rejected clip, or an error that a retry may cure
            raise
        except Exception as error:
            raise AudiotokError(f"The stage {self.kind} failed on {clip_name}: {error!r}") from error

        is_dict_of_columns = isinstance(result, Mapping) and result and all(isinstance(name, str) for name in result)
        if not is_dict_of_columns:
            raise AudiotokError(f"The stage {self.kind} gave {result!r:.60}. It should give a dict of its columns.")
        return dict(result)

    def _convert_result(self, result: Result, clip_name: str) -> Result:
        """Convert each value to its column's type, in place. A missing column counts as None.

        Raise AudiotokError if the result has a column that the stage's schema lacks.
        """
        for name in result:
            if name not in self._column_types:
                raise AudiotokError(
                    f"The stage {self.kind} gave {name} for {clip_name}, "
                    f"but its columns are {', '.join(self._column_types)}. "
                    "Give the same ones for every clip, with None for a value that a clip lacks."
                )
        for name in self._column_types:
            result[name] = self._convert_value(name, result.get(name), clip_name)
        return result

    def _convert_value(self, name: str, value: Any, clip_name: str) -> Any:
        """Return a value in the type of the column `name`, or raise an error that tells the user what to change."""
        column_type = self._column_types[name]
        is_scalar = column_type in SCALAR_TYPES
        try:
            return convert_to_column_type(value, column_type)
        except TypeError:
            problem = f"where {column_type} was expected"
            advice = _DECLARE_COLUMNS_ADVICE if is_scalar else ""
        except ValueError as error:
            problem = f"but {error}"
            advice = _DECLARE_COLUMNS_ADVICE if is_scalar else "Give an array of one type for every clip."
        message = f"The stage {self.kind} gave {value!r:.60} as {name} for {clip_name}, {problem}. {advice}"
        raise AudiotokError(message.strip())


@dataclass(frozen=True)
class _RegisteredFunction:
    """A user's function, with everything that is known about it when `register_stage` is called."""

    name: str
    function: Callable[..., Any]
    source: str
    rate_hz: int
    revision: int | str
    column_types: dict[str, str]  # empty if the user declared none
    defaults: dict[str, Any]  # the keyword defaults that are numbers, strings or None


class _FunctionSettings(StageSettings):
    """The base of the settings class that `make_settings_class` generates for each function."""

    model_config: ClassVar[ConfigDict] = ConfigDict(arbitrary_types_allowed=True, serialize_by_alias=True)

    registered_function: ClassVar[_RegisteredFunction]

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the stage for the user's function. If no column types were declared, infer them from a trial call."""
        registered = self.registered_function
        stage = FunctionStage(
            registered.name,
            registered.function,
            registered.source,
            registered.rate_hz,
            registered.revision,
            self._keyword_arguments(),
        )
        column_types = registered.column_types
        if not column_types:
            # `pins` saves the inferred types, so that later runs need not call the function to learn them.
            column_types = pins.remember(f"{registered.name}-{stage.fingerprint}", stage.infer_column_types)
        stage.set_column_types(column_types)
        return [stage]

    def _keyword_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for the function: its simple defaults, overridden by the recipe's values.

        These are part of the fingerprint. A value that equals its default is replaced by that default (50.0 by 50), so
        that writing a default in the recipe recomputes nothing.
        """
        defaults = self.registered_function.defaults
        arguments = dict(defaults)
        for field_name, field in type(self).model_fields.items():
            keyword = field.alias  # the name of the function's parameter, or None for the inherited field `kind`
            is_set_in_recipe = field_name in self.model_fields_set
            if keyword and is_set_in_recipe:
                recipe_value = getattr(self, field_name)
                if keyword not in defaults or recipe_value != defaults[keyword]:
                    arguments[keyword] = recipe_value
        extra_keywords = self.model_extra or {}  # the recipe's other keys, for a function that takes `**kwargs`
        return arguments | extra_keywords


class _AnyKeywordFunctionSettings(_FunctionSettings):
    """The base of the settings class for a function that takes `**kwargs`, and so accepts any key."""

    model_config: ClassVar[ConfigDict] = ConfigDict(extra="allow")


def make_settings_class(
    name: str, function: Callable[..., Any], rate_hz: int, revision: int | str, columns: Mapping[str, type] | None
) -> type[StageSettings]:
    """Return a settings class whose keys are the function's keyword parameters, and which builds a `FunctionStage`.

    A key's value is validated against the parameter's type annotation, if it has one.
    """
    if not (isinstance(rate_hz, int) and 1000 <= rate_hz <= 384_000):
        raise AudiotokError(f"rate_hz is {rate_hz!r}; it should be a whole number from 1000 to 384000.")
    column_types = _declared_column_types(columns or {})
    source = function_source(function)  # read it now, before the user can edit the file

    signature = inspect.signature(function, eval_str=True)
    parameters = list(signature.parameters.values())[1:]  # the first parameter receives the samples
    if any(parameter.name == "kind" for parameter in parameters):
        raise AudiotokError(f"The stage {name} has a keyword `kind`, which a recipe uses for itself. Rename it.")
    keyword_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    keywords = [parameter for parameter in parameters if parameter.kind in keyword_kinds]
    takes_any_keyword = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)

    defaults = _simple_defaults(keywords)
    base = _AnyKeywordFunctionSettings if takes_any_keyword else _FunctionSettings
    fields = _pydantic_fields(keywords, defaults)
    module_name = function.__module__ or __name__  # this marks the class as belonging to the user's code
    settings_class = cast(type[_FunctionSettings], create_model(name, __base__=base, __module__=module_name, **fields))
    settings_class.registered_function = _RegisteredFunction(
        name, function, source, rate_hz, revision, column_types, defaults
    )
    return settings_class


def _declared_column_types(columns: Mapping[str, type]) -> dict[str, str]:
    """Convert a user's declaration such as `{"pitch_hz": float}` to `{"pitch_hz": "float"}`."""
    column_types = {name: getattr(python_type, "__name__", "") for name, python_type in columns.items()}
    if any(column_type not in SCALAR_TYPES for column_type in column_types.values()):
        raise AudiotokError(f"The types in `columns` should be among {', '.join(SCALAR_TYPES)}.")
    return column_types


def _simple_defaults(keywords: list[Parameter]) -> dict[str, Any]:
    """Return the defaults that are numbers, strings or None, by the parameter's name.

    Any other default, such as a function, reaches the fingerprint only as part of the source code.
    """
    return {
        keyword.name: keyword.default for keyword in keywords if isinstance(keyword.default, int | float | str | None)
    }


def _pydantic_fields(keywords: list[Parameter], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return an (annotation, Field) pair for each keyword parameter, as pydantic's `create_model` takes them."""
    fields = {}
    for keyword in keywords:
        annotation = Any if keyword.annotation is Parameter.empty else keyword.annotation
        is_required = keyword.default is Parameter.empty
        # pydantic takes `...` to mean "required". A default that is not in `defaults` becomes None here. That None is
        # never passed to the function, which then uses its own default.
        default = ... if is_required else defaults.get(keyword.name)
        # The real name is only an alias, since it may equal the name of a method such as `build`.
        fields[f"key_{keyword.name}"] = (annotation, Field(default, alias=keyword.name))
    return fields
