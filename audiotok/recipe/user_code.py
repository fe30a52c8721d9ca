"""Find the constants and functions that a user's function or class depends on, without running it.

The search follows globals, closures, default arguments and the user's own modules. It stops at installed libraries.
The results are used to warn that a plug-in stage was edited, and to find the columns that a user's filter names.

Everything that is found gets a path, such as "LIMITS", "config.rate" or "LIMITS[0]". Paths are part of the digests
that a store keeps, so their format must not change.

The root is the function, class or object at which the search starts. A constant is a value such as a number, a string
or an array that the code refers to by name. A literal is a value that is written inside a function's body. A digest is
a hash, and the store is the folder where audiotok keeps its results.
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

_Child = tuple[str, Any]  # the path and the value of something that another value refers to

_MAX_DEPTH = 12  # how many levels of containers and objects are searched, starting again at each function
_SCALAR_TYPES = (str, bytes, int, float, complex, type(None), PurePath, Enum, range, np.generic)
_CONSTANT_TYPES = (*_SCALAR_TYPES, re.Pattern, np.ndarray)
_CONTAINER_TYPES = (tuple, list, set, frozenset)
_IGNORED_CLASS_MEMBERS = ("__doc__", "__module__", "__firstlineno__")  # these do not affect what a class does
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def function_source(function: Any) -> str:
    """Return a function's source code. If it has none, return a text that is built from its bytecode."""
    try:
        return inspect.getsource(function)
    except OSError:  # the function was typed at an interactive prompt
        code = function.__code__
        constants = [value for value in code.co_consts if not inspect.iscode(value)]
        return repr((code.co_code, code.co_names, constants))


class UserCode:
    """All of a user's own functions and constants that can be reached from one function, class or object."""

    def __init__(self, root: object) -> None:
        """Search everything that `root` refers to, and record the functions, constants and literals."""
        root_module = str(getattr(root, "__module__", ""))
        self._root_package = root_module.partition(".")[0]
        self._functions: dict[str, FunctionType] = {}  # by path
        self._constants: dict[str, Any] = {}  # by path
        self._literals: list[Any] = []  # the values that are written inside the functions' bodies
        self._assigned_globals: set[str] = set()  # a function assigns to these, so they are state and not constants
        self._visited: dict[int, object] = {}  # by id; holding each object stops Python from reusing its id
        self._visit(getattr(root, "__name__", "self"), root, used_names=(), depth=0)

    def strings(self) -> set[str]:
        """Return every string among the constants and literals, including the values of string enums."""
        strings = set()
        for value in [*self._literals, *self._constants.values()]:
            plain_value = value.value if isinstance(value, Enum) else value
            if isinstance(plain_value, str):
                strings.add(plain_value)
        return strings

    def digests(self) -> dict[str, str]:
        """Return a digest (hash) of each function's source and of each constant's value, by name.

        All items of a container, such as "LIMITS[0]" and "LIMITS[1]", go into one digest under "LIMITS".

        A global variable that a function assigns to is left out, because it changes while the code runs.
        """
        texts_by_name = {name: [function_source(function)] for name, function in self._functions.items()}
        for path, value in self._constants.items():
            name = path.partition("[")[0]  # "LIMITS[0]" gives "LIMITS".
            if name not in self._assigned_globals:
                texts_by_name.setdefault(name, []).append(f"{path}={_constant_as_text(value)}")
        return {name: digest_of(sorted(texts)) for name, texts in texts_by_name.items()}

    def _is_user_module(self, module_name: object) -> bool:
        """Return True if a module is the user's own code, and not audiotok or an installed library.

        That is so if it is in the root's package, or its file is outside the library folders.
        """
        package = str(module_name).partition(".")[0]
        if package in ("audiotok", "builtins"):
            return False
        if package == self._root_package:
            return True
        module = sys.modules.get(str(module_name))
        path = getattr(module, "__file__", None)
        return bool(path and not path.startswith(_LIBRARY_FOLDERS))

    def _visit(self, path: str, value: Any, used_names: tuple[str, ...], depth: int) -> None:
        """Record `value` if it is a constant. Otherwise visit everything that it refers to.

        `used_names` are the global and attribute names in the function that led here. If `value` is a module, only its
        members with those names are visited.
        """
        if isinstance(value, _CONSTANT_TYPES):
            self._constants[path] = value
            return
        if depth >= _MAX_DEPTH:
            return

        if isinstance(value, ModuleType):  # a module is visited again for each function, which may use other members
            children = self._module_members(path, value, used_names)
        elif id(value) in self._visited:
            return
        else:
            self._visited[id(value)] = value
            children = self._expand(path, value)
        for child_path, child in children:
            self._visit(child_path, child, used_names, depth + 1)

    def _module_members(self, path: str, module: ModuleType, used_names: tuple[str, ...]) -> Iterator[_Child]:
        """Yield (path, member) for each member of a user's module that is in `used_names`. A library yields nothing."""
        if not self._is_user_module(module.__name__):
            return
        members = vars(module)
        for name in used_names:
            if name in members:
                yield f"{path}.{name}", members[name]

    def _expand(self, path: str, value: Any) -> Iterator[_Child]:
        """Yield (path, object) for each object that `value` refers to, according to its type.

        For a container, its length is also recorded as a constant. For a user's function nothing is yielded, because
        `_visit_function` visits its references directly.
        """
        if self._is_plain_container(value):
            self._constants[f"{path}[length]"] = len(value)
            yield from _container_items(path, value)
        elif isinstance(value, partial):
            yield path, value.func
            yield f"{path}[args]", value.args
            yield f"{path}[keywords]", value.keywords
        elif isinstance(value, MethodType):
            yield path, value.__func__
            yield path, value.__self__
        elif isinstance(value, property):
            yield path, value.fget
        elif isinstance(value, cached_property):
            yield path, value.func
        elif isinstance(value, type):
            yield from self._class_members(value)
        elif isinstance(value, FunctionType) and self._is_user_module(value.__globals__.get("__name__")):
            self._visit_function(path, value)
        elif self._is_user_module(type(value).__module__):  # an instance of a user's class
            yield path, type(value)
            for name, attribute in getattr(value, "__dict__", {}).items():
                yield f"{path}.{name}", attribute
        else:
            yield from _wrapped_function(path, value)

    def _is_plain_container(self, value: Any) -> bool:
        """Return True for a list, tuple, set or mapping whose class is Python's or the user's.

        A library's container is not searched, because it may load each value lazily.
        """
        type_module = type(value).__module__
        has_plain_type = type_module in ("builtins", "collections") or self._is_user_module(type_module)
        return has_plain_type and isinstance(value, (Mapping, *_CONTAINER_TYPES))

    def _class_members(self, cls: type) -> Iterator[_Child]:
        """Yield the methods and attributes that the user defined in a class and in its base classes."""
        for base in reversed(cls.__mro__):
            if not self._is_user_module(base.__module__):
                continue
            for name, member in list(vars(base).items()):
                if name not in _IGNORED_CLASS_MEMBERS:
                    yield f"{base.__name__}.{name}", member

    def _visit_function(self, path: str, function: FunctionType) -> None:
        """Record a user's function and its literals, then visit its globals, its closure and its default arguments."""
        # Two functions can have the same path, such as globals of the same name in different modules.
        is_path_taken = path in self._functions
        self._functions[function.__qualname__ if is_path_taken else path] = function

        all_names: list[str] = []
        for code in _nested_code_objects(function.__code__):
            all_names += code.co_names  # the global and attribute names that the code uses
            self._record_literals(code)
            self._record_assigned_globals(code)
        used_names = tuple(dict.fromkeys(all_names))  # without repeats, in order

        referenced_by_name = {name: function.__globals__[name] for name in used_names if name in function.__globals__}
        referenced_by_name |= _closure_variables(function)
        referenced_by_name[f"{path}[defaults]"] = _default_arguments(function)
        for name, value in referenced_by_name.items():
            self._visit(name, value, used_names, depth=0)

    def _record_literals(self, code: CodeType) -> None:
        """Record the values that are written in this code. For a literal tuple or set, record its items."""
        for constant in code.co_consts:
            if isinstance(constant, _CONTAINER_TYPES):
                self._literals.extend(constant)
            else:
                self._literals.append(constant)

    def _record_assigned_globals(self, code: CodeType) -> None:
        """Record the names of the global variables that this code assigns to, by reading its bytecode."""
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_GLOBAL":
                self._assigned_globals.add(instruction.argval)


def _container_items(path: str, container: Any) -> Iterator[_Child]:
    """Yield (path, item) for each item of a container, in a repeatable order.

    For a mapping, yield each key as "PATH[0]" and then its value as "PATH[0].value".
    """
    items = sorted(container, key=repr) if isinstance(container, set | frozenset) else container
    for index, item in enumerate(items):
        yield f"{path}[{index}]", item
        if isinstance(container, Mapping):
            yield f"{path}[{index}].value", container[item]


def _wrapped_function(path: str, value: Any) -> Iterator[_Child]:
    """Yield the function inside a wrapper such as `functools.cache` or `staticmethod`, if `value` is a wrapper."""
    wrapped = inspect.getattr_static(value, "__wrapped__", None)  # this runs no `__getattr__` of a library's object
    if inspect.ismemberdescriptor(wrapped):  # the attribute is in a slot, and `getattr_static` gave the slot itself
        yield path, value.__wrapped__
    elif wrapped is not None:
        yield path, wrapped


def _nested_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code object, and the code objects of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code_objects(constant)


def _closure_variables(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function takes from its enclosing functions, by name."""
    variables = {}
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        with suppress(ValueError):  # the variable has no value yet
            variables[name] = cell.cell_contents
    return variables


def _default_arguments(function: FunctionType) -> list[Any]:
    positional_defaults = function.__defaults__ or ()
    keyword_only_defaults = function.__kwdefaults__ or {}
    return [*positional_defaults, *keyword_only_defaults.values()]


def _constant_as_text(constant: object) -> str:
    """Return a text that changes whenever the value changes.

    Arrays and regular expressions need special handling, because `repr` shortens long ones.
    """
    if isinstance(constant, np.ndarray):
        if constant.dtype.hasobject:
            return repr(constant.tolist())
        return xxhash.xxh3_128_hexdigest(constant.tobytes())
    if isinstance(constant, re.Pattern):
        return repr((constant.pattern, constant.flags))
    return repr(constant)
