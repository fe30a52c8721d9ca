"""Find the constants and functions that a user's function or class depends on, without running it.

The search follows globals, closures, defaults and the user's own modules. It stops at installed libraries.
"""

import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from audiotok.io.digests import digest_of

_MAX_DEPTH = 12
_SCALARS = (str, bytes, int, float, complex, type(None), PurePath, Enum, range, np.generic)
_CONTAINERS = (tuple, list, set, frozenset)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def function_source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # typed at a prompt
        code = function.__code__
        return repr((code.co_code, code.co_names, [value for value in code.co_consts if not inspect.iscode(value)]))


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the lambdas and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


class UserCode:
    """All of a user's own code and constants that one function, class or object can reach."""

    def __init__(self, root: object) -> None:
        self._package = str(getattr(root, "__module__", "")).partition(".")[0]
        self._functions: dict[str, FunctionType] = {}
        self._constants: dict[str, Any] = {}
        self._literals: list[Any] = []
        self._reassigned: set[str] = set()  # by a `global` statement, so they are state and not constants
        self._visited: dict[int, object] = {}
        self._visit(getattr(root, "__name__", "self"), root, (), 0)

    def strings(self) -> set[str]:
        """Return every string among its constants and literals."""
        values = [*self._literals, *self._constants.values()]
        return {value.value if isinstance(value, Enum) else value for value in values if _is_text(value)}

    def digests(self) -> dict[str, str]:
        """Return a digest of each function's source and each constant's value, by its name."""
        parts: dict[str, list[str]] = {name: [function_source(function)] for name, function in self._functions.items()}
        for path, value in self._constants.items():
            name = path.partition("[")[0]
            if name not in self._reassigned:
                parts.setdefault(name, []).append(f"{path}={_as_text(value)}")
        return {name: digest_of(sorted(texts)) for name, texts in parts.items()}

    def _is_users(self, module_name: object) -> bool:
        package = str(module_name).partition(".")[0]
        if package in ("audiotok", "builtins"):
            return False
        path = getattr(sys.modules.get(str(module_name)), "__file__", None)
        return package == self._package or bool(path and not path.startswith(_LIBRARY_FOLDERS))

    def _visit(self, name: str, value: Any, attributes: tuple[str, ...], depth: int) -> None:
        """`attributes` are the names in the code that refers to the value, which say what it takes from a module."""
        if isinstance(value, (*_SCALARS, re.Pattern, np.ndarray)):
            self._constants[name] = value
        elif depth < _MAX_DEPTH:
            for part_name, part in self._parts(name, value, attributes):
                self._visit(part_name, part, attributes, depth + 1)

    def _parts(self, name: str, value: Any, attributes: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                yield from ((f"{name}.{key}", vars(value)[key]) for key in attributes if key in vars(value))
            return
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value

        is_plain = type(value).__module__ in ("builtins", "collections") or self._is_users(type(value).__module__)
        if is_plain and isinstance(value, (Mapping, *_CONTAINERS)):  # a library's mapping may load each value lazily
            self._constants[f"{name}[length]"] = len(value)
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            for index, item in enumerate(items):
                yield f"{name}[{index}]", item
                if isinstance(value, Mapping):
                    yield f"{name}[{index}].value", value[item]
        elif isinstance(value, partial):
            yield from ((name, value.func), (f"{name}[args]", value.args), (f"{name}[keywords]", value.keywords))
        elif isinstance(value, MethodType):
            yield from ((name, value.__func__), (name, value.__self__))
        elif isinstance(value, property | cached_property):
            yield name, value.fget if isinstance(value, property) else value.func
        elif isinstance(value, type):
            for base in (base for base in reversed(value.__mro__) if self._is_users(base.__module__)):
                members = {key: member for key, member in vars(base).items() if key not in ("__doc__", "__module__")}
                yield from ((f"{base.__name__}.{key}", members[key]) for key in members if key != "__firstlineno__")
        elif isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            self._visit_function(name, value)
        elif self._is_users(type(value).__module__):
            yield name, type(value)
            yield from ((f"{name}.{key}", member) for key, member in getattr(value, "__dict__", {}).items())
        elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:  # as by `functools.cache`
            yield name, value.__wrapped__ if inspect.ismemberdescriptor(wrapped) else wrapped

    def _visit_function(self, name: str, function: FunctionType) -> None:
        self._functions[function.__qualname__ if name in self._functions else name] = function
        codes = list(_code_objects(function.__code__))
        attributes = tuple(dict.fromkeys(attribute for code in codes for attribute in code.co_names))
        for code in codes:
            for constant in code.co_consts:
                self._literals += constant if isinstance(constant, _CONTAINERS) else [constant]
            instructions = dis.get_instructions(code)
            self._reassigned.update(step.argval for step in instructions if step.opname == "STORE_GLOBAL")

        reached = {key: function.__globals__[key] for key in attributes if key in function.__globals__}
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                reached[key] = cell.cell_contents
        reached[f"{name}[defaults]"] = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for key, value in reached.items():
            self._visit(key, value, attributes, 0)


def _is_text(value: object) -> bool:
    return isinstance(value.value if isinstance(value, Enum) else value, str)


def _as_text(constant: object) -> str:
    """Return a text that changes with the value. The `repr` of a long array or pattern leaves its middle out."""
    if isinstance(constant, np.ndarray):
        return repr(constant.tolist()) if constant.dtype.hasobject else xxhash.xxh3_128_hexdigest(constant.tobytes())
    return repr((constant.pattern, constant.flags) if isinstance(constant, re.Pattern) else constant)
