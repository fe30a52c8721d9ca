"""Users' plug-ins: Python files that register stages and filters."""

import linecache
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import decode_source
from types import ModuleType

from audiotok.errors import wrap_plugin_errors
from audiotok.io import files
from audiotok.io.digests import digest_of


@dataclass(frozen=True)
class Plugin:
    """It carries its source, so that a worker on another machine runs the very code that the flow read."""

    uri: str
    source: str

    @property
    def module_name(self) -> str:
        return f"audiotok_plugin_{digest_of(self.uri, self.source)}"

    def run(self) -> None:
        module = sys.modules[self.module_name] = ModuleType(self.module_name)
        module.__file__ = self.uri
        linecache.cache[self.uri] = (len(self.source), None, self.source.splitlines(keepends=True), self.uri)
        LOADED_PLUGINS[self.module_name] = self
        exec(compile(self.source, self.uri, "exec"), module.__dict__)


LOADED_PLUGINS: dict[str, Plugin] = {}


def is_audiotok_code(definition: object) -> bool:
    """Return True for a class or function that is built into audiotok."""
    return str(getattr(definition, "__module__", "")).startswith("audiotok.")


def catching_plugin_errors(definition: object, failure: str) -> AbstractContextManager[None]:
    """Return `running_user_code` for a plug-in's class, and a context that does nothing for a built-in one."""
    return nullcontext() if is_audiotok_code(definition) else wrap_plugin_errors(failure)


def load_plugin(uri: str) -> str:
    try:
        with files.open_read(uri) as file:
            source = decode_source(file.read())
        Plugin(uri, source).run()
    except Exception as error:
        raise ValueError(f"{uri} failed: {type(error).__name__}: {error}") from error
    return uri
