"""Keep the import paths of earlier releases working after modules and names have moved.

`audiotok/__init__.py` installs `ReleasedPathFinder`, which reads the tables in `moved_names.py` and does three things:

- A released module that no longer exists is imported as a `ForwardingModule`, which stands in for its successor.
- A released module that still exists gets a module-level `__getattr__`, which resolves its old names.
- A class whose members were renamed gets an `_OldMemberName` for each, through which the member can be read or called.

The type checker sees none of this, so audiotok's own code cannot use an old path by accident.

A *released* path or name is one that an earlier release had. A moved module's *successor* is the module that took over
its job. The tables leave out the prefix `audiotok.`, and look like this:

    MOVED_MODULES    {"old.module": "successor.module"}
    RENAMED          {"old.module": {"old_name": "new_name", "moved_name": "other.module:new_name"}}
    RENAMED_MEMBERS  {"module": {"Class.old_member": "new_member"}}
"""

import importlib
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from audiotok.moved_names import MOVED_MODULES, RENAMED, RENAMED_MEMBERS

PACKAGE_PREFIX = "audiotok."


def _current_location(released_module: str, released_name: str) -> tuple[ModuleType, str]:
    """Return the module that holds a released name today, and the name that it has there."""
    released_path = released_module.removeprefix(PACKAGE_PREFIX)
    successor = MOVED_MODULES.get(released_path, released_path)
    target = RENAMED.get(released_path, {}).get(released_name, released_name)
    other_module, _, current_name = target.rpartition(":")  # `target` is "name" or "other.module:name".
    return importlib.import_module(PACKAGE_PREFIX + (other_module or successor)), current_name


def _is_moved_submodule(package_name: str, name: str) -> bool:
    """Return True if `package_name.name` is the old path of a module that has moved."""
    return f"{package_name}.{name}".removeprefix(PACKAGE_PREFIX) in MOVED_MODULES


def _get_renamed(module_name: str, name: str) -> Any:
    """Return the object that a module used to hold under `name`. This serves as that module's `__getattr__`."""
    if name in RENAMED.get(module_name.removeprefix(PACKAGE_PREFIX), {}):
        module, current_name = _current_location(module_name, name)
        return getattr(module, current_name)
    if _is_moved_submodule(module_name, name):
        return importlib.import_module(f"{module_name}.{name}")
    raise AttributeError(f"module '{module_name}' has no attribute '{name}'")


class ForwardingModule(ModuleType):
    """A stand-in for a module that has moved. Its names are read from, and set on, the modules that now hold them."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # The original value of each name that was assigned to, so that `__delattr__` can restore it.
        # This is set through `vars`, because `__setattr__` would forward it to the successor.
        vars(self)["_replaced_values"] = {}

    def __getattr__(self, name: str) -> Any:
        """Return the moved submodule with this old name, or else the object from the module that now holds it."""
        if name == "__all__":
            return self._public_names()
        if name.startswith("__"):
            raise AttributeError(name)
        if _is_moved_submodule(self.__name__, name):
            return importlib.import_module(f"{self.__name__}.{name}")
        module, current_name = _current_location(self.__name__, name)
        return getattr(module, current_name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set a name on the module that now holds it, and remember its original value for `__delattr__`."""
        # Python's import system sets a module's special attributes and its submodules. Those belong to the stand-in.
        if name.startswith("__") or isinstance(value, ModuleType):
            super().__setattr__(name, value)
        else:
            module, current_name = _current_location(self.__name__, name)
            self._replaced_values.setdefault(name, getattr(module, current_name))
            setattr(module, current_name, value)

    def __delattr__(self, name: str) -> None:
        """Undo an assignment. `unittest.mock.patch` and pytest's `monkeypatch` end a patch by deleting the name."""
        if name in self._replaced_values:
            module, current_name = _current_location(self.__name__, name)
            setattr(module, current_name, self._replaced_values.pop(name))
        else:
            super().__delattr__(name)

    def _public_names(self) -> list[str]:
        """Return the names that `from MODULE import *` gives."""
        released_path = self.__name__.removeprefix(PACKAGE_PREFIX)
        successor = importlib.import_module(PACKAGE_PREFIX + MOVED_MODULES[released_path])
        current_names = [name for name in vars(successor) if not name.startswith("_")]
        return [*current_names, *RENAMED.get(released_path, {})]


class _ForwardingLoader(Loader):
    """A loader that creates a `ForwardingModule` for the old path of a module that has moved."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return ForwardingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Import the successor now, because importing a module may register stages, filters or commands."""
        released_path = module.__name__.removeprefix(PACKAGE_PREFIX)
        importlib.import_module(PACKAGE_PREFIX + MOVED_MODULES[released_path])


class _OldMemberName:
    """A descriptor that gives a class's method or attribute under the name that it was released with."""

    def __init__(self, current_name: str) -> None:
        self._current_name = current_name

    def __get__(self, instance: object, owner: type) -> Any:
        """Return the member under its current name, from the instance, or from the class if there is no instance."""
        if instance is None:
            return getattr(owner, self._current_name, self)  # a dataclass's field exists only on its instances
        return getattr(instance, self._current_name)


class _LoaderWithOldNames(SourceFileLoader):
    """Load a module as usual, and then add its released names to it and to its classes."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        path = module.__name__.removeprefix(PACKAGE_PREFIX)
        if path in RENAMED:
            vars(module)["__getattr__"] = partial(_get_renamed, module.__name__)
        for released_member, current_name in RENAMED_MEMBERS.get(path, {}).items():
            class_name, released_name = released_member.split(".")
            setattr(getattr(module, class_name), released_name, _OldMemberName(current_name))


class ReleasedPathFinder(MetaPathFinder):
    """An import hook for the modules that the tables list. It leaves every other import to Python."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Tell Python how to import the module `fullname`, or return None to have it imported as usual.

        A module that has moved gets a stand-in. A module with renamed contents gets a loader that adds the old names.
        """
        if not fullname.startswith(PACKAGE_PREFIX):
            return None
        released_path = fullname.removeprefix(PACKAGE_PREFIX)
        if released_path in MOVED_MODULES:
            # Every stand-in counts as a package, so that Python also looks for its moved submodules.
            return ModuleSpec(fullname, _ForwardingLoader(), is_package=True)
        if released_path not in RENAMED and released_path not in RENAMED_MEMBERS:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LoaderWithOldNames(fullname, spec.loader.path)
        return spec
