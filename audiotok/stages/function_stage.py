"""A stage made of a user's function."""

import inspect
import json
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import ConfigDict, Field, create_model

from audiotok.audio.chunking import Samples
from audiotok.audio.references import AudioRef
from audiotok.errors import AudiotokError, BadInput
from audiotok.io.array_cells import array_field
from audiotok.models.checkpoints import ModelPins
from audiotok.recipe.user_code import function_source
from audiotok.stages.base import AudioStage, Result, Stage, StageSettings
from audiotok.stages.result_checks import cast_without_loss

DEFAULT_RATE_HZ = 16_000
MAX_SECONDS = 3600  # the function gets a clip whole
TRIAL_SECONDS = 3

_TYPES = {"float": pa.float64(), "int": pa.int64(), "bool": pa.bool_(), "str": pa.string()}
_OF_TRAINERS = ("tokens", "mel", "text_seq", "text_pool")
_DECLARE = "Say what it gives, as in register_stage(..., columns={'pitch_hz': float})."


def _type_of(value: Any) -> str:
    """One of `_TYPES`, or an array's type and its count of dimensions. Python gives 0 for 0.0 too easily for "int"."""
    if isinstance(value, str | bool | np.bool_):
        return "str" if isinstance(value, str) else "bool"
    if value is None or isinstance(value, numbers.Real):
        return "float"
    try:
        array = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        return type(value).__name__
    if array.dtype.kind not in "biuf":
        return type(value).__name__
    return f"{array.dtype.name}[{array.ndim}]" if array.ndim else _type_of(array.item())


def _field(name: str, kind: str) -> pa.Field:
    if kind in _TYPES:
        return pa.field(name, _TYPES[kind])
    dtype, _, dimensions = kind.removesuffix("]").partition("[")
    return array_field(name, dtype, (-1,) * int(dimensions), varying=int(dimensions))


def _fitted(value: Any, kind: str) -> Any:
    """Return a value as its column's type. A number that is not finite becomes None.

    Raise TypeError if it is of another kind, and ValueError if the type cannot hold it.
    """
    found = _type_of(value)
    if kind not in _TYPES:
        if found[-3:] != kind[-3:]:
            raise TypeError
        return cast_without_loss(value, kind.partition("[")[0])

    if isinstance(value, np.generic) or hasattr(value, "ndim"):
        value = value.item()
    if isinstance(value, int) and found == "float" and kind in ("int", "float"):
        if abs(value) >= 2**63 or (kind == "float" and float(value) != value):
            raise ValueError(f"a column of type {kind} cannot hold it exactly")
    elif value is None or (found == "float" and kind != "str" and not math.isfinite(value)):
        return None
    if kind == "int" and found == "float" and value == int(value):
        return cast_without_loss(value, "int64").item()
    if found != kind:
        raise TypeError
    if kind == "str":
        return str(value).encode().decode()  # which refuses half of a surrogate pair
    return float(value) if kind == "float" else bool(value)


def _trial_sound(rate_hz: int) -> Samples:
    """A buzz at a voice's pitch that swells and fades, in faint noise."""
    seconds = np.arange(TRIAL_SECONDS * rate_hz) / rate_hz
    buzz = (seconds * 140 % 1 - 0.5) * (0.4 + 0.3 * np.sin(2 * np.pi * 3 * seconds))
    return (buzz + np.random.default_rng(0).normal(0, 0.005, len(seconds))).astype(np.float32)


class FunctionStage(AudioStage):
    longest_seconds = MAX_SECONDS

    def __init__(
        self, kind: str, function: Callable[..., Any], source: str, rate_hz: int, revision: int | str, settings: Result
    ) -> None:
        self.kind, self.rate_hz, self.revision = kind, rate_hz, revision
        self.function, self._source, self._settings = function, source, settings

    def description(self) -> dict[str, Any]:
        return {"rate_hz": self.rate_hz, "settings": json.loads(json.dumps(self._settings, default=str))}

    def identity(self) -> dict[str, Any]:
        return {"source": self._source, **self.description()}

    def declare(self, types: dict[str, str]) -> None:
        if taken := [name for name in types if name in _OF_TRAINERS]:
            raise AudiotokError(
                f"The stage {self.kind} gives a column '{taken[0]}', which exports would take for a built-in stage's. "
                f"Rename it, as to {self.kind}_{taken[0]}."
            )
        self._types = types
        self.schema = pa.schema([_field(name, kind) for name, kind in types.items()])

    def try_out(self) -> dict[str, str]:
        """Give each column's type."""
        try:
            result = self._call(_trial_sound(self.rate_hz), "a made-up sound, which was to show its columns")
        except BadInput as fault:
            raise AudiotokError(f"The stage {self.kind} rejected a made-up sound ({fault}). {_DECLARE}") from fault
        types = {name: _type_of(value) for name, value in result.items()}
        for name, kind in types.items():
            if kind not in _TYPES and "[" not in kind:
                raise AudiotokError(f"The stage {self.kind} gave a {kind} for {name}, not a number, text or an array.")
        return types

    def _call(self, samples: Samples, clip: str) -> Result:
        try:
            result = self.function(samples, **self._settings)
        except (BadInput, MemoryError, OSError):
            raise
        except Exception as error:
            raise AudiotokError(f"The stage {self.kind} failed on {clip}: {error!r}") from error
        if not (isinstance(result, Mapping) and result and all(isinstance(name, str) for name in result)):
            raise AudiotokError(f"The stage {self.kind} gave {result!r:.60}. It should give a dict of its columns.")
        return dict(result)

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        for reference, blocks in zip(batch, self.clips(batch), strict=True):
            try:
                samples = np.concatenate(list(blocks))
                yield self._checked(self._call(samples, reference.uri), reference.uri)
            except BadInput as fault:
                yield fault

    def _checked(self, result: Result, clip: str) -> Result:
        if unknown := [name for name in result if name not in self._types]:
            raise AudiotokError(
                f"The stage {self.kind} gave {unknown[0]} for {clip}, but its columns are {', '.join(self._types)}. "
                "Give the same ones for every clip, with None for a value that a clip lacks."
            )
        for name, kind in self._types.items():
            try:
                result[name] = _fitted(result.get(name), kind)
            except TypeError:
                raise AudiotokError(
                    f"The stage {self.kind} gave {result.get(name)!r:.60} as {name} for {clip}, where {kind} was "
                    f"expected. {_DECLARE if kind in _TYPES else ''}".strip()
                ) from None
            except ValueError as error:
                advice = _DECLARE if kind in _TYPES else "Give an array of one type for every clip."
                raise AudiotokError(
                    f"The stage {self.kind} gave {result.get(name)!r:.60} as {name} for {clip}, but {error}. {advice}"
                ) from None
        return result


def make_settings_class(
    name: str, function: Callable[..., Any], rate_hz: int, revision: int | str, columns: Mapping[str, type] | None
) -> type[StageSettings]:
    """The function's keywords become the recipe's keys, checked against their annotations where they have any."""
    if not (isinstance(rate_hz, int) and 1000 <= rate_hz <= 384_000):
        raise AudiotokError(f"rate_hz is {rate_hz!r}; it should be a whole number from 1000 to 384000.")
    declared = {column: getattr(kind, "__name__", "") for column, kind in (columns or {}).items()}
    if not _TYPES.keys() >= set(declared.values()):
        raise AudiotokError(f"The types in `columns` should be among {', '.join(_TYPES)}.")
    source = function_source(function)  # now, while the file is as it was run
    keywords = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
    if any(it.name == "kind" for it in keywords):
        raise AudiotokError(f"The stage {name} has a keyword `kind`, which a recipe uses for itself. Rename it.")
    takes_any = any(it.kind == it.VAR_KEYWORD for it in keywords)

    class Base(StageSettings):
        model_config: ClassVar[ConfigDict] = ConfigDict(
            extra="allow" if takes_any else "forbid", arbitrary_types_allowed=True, serialize_by_alias=True
        )

        def build(self, pins: ModelPins) -> list[Stage[Any]]:
            fields = type(self).model_fields
            given = {
                it.alias: getattr(self, key) for key, it in fields.items() if it.alias and key in self.model_fields_set
            }
            changed = {key: it for key, it in given.items() if key not in defaults or it != defaults[key]}
            settings = defaults | changed | (self.model_extra or {})
            stage = FunctionStage(name, function, source, rate_hz, revision, settings)
            stage.declare(declared or pins.remember(f"{name}-{stage.fingerprint}", stage.try_out))
            return [stage]

    named = [it for it in keywords if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    # So that typing a default out recomputes nothing. Any other default, such as a function, is part of the source.
    defaults: Result = {it.name: it.default for it in named if isinstance(it.default, int | float | str | None)}
    # By alias, since a keyword may be named like a method of the class.
    fields: dict[str, Any] = {
        f"key_{it.name}": (
            Any if it.annotation is it.empty else it.annotation,
            Field(... if it.default is it.empty else defaults.get(it.name), alias=it.name),
        )
        for it in named
    }
    return create_model(name, __base__=Base, __module__=function.__module__ or __name__, **fields)
