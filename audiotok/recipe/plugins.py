"""Load plug-ins, which are users' Python files that register their own stages, filters or exports."""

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
    """A plug-in's file and its source code.

    The source is kept so that a worker on another machine runs exactly the code that the main process read.
    """

    uri: str
    source: str

    @property
    def module_name(self) -> str:
        """Return a name that is the same in every process, and that changes when the file is edited."""
        return f"audiotok_plugin_{digest_of(self.uri, self.source)}"

    def run(self) -> None:
        """Execute the source as a new module, and record it in `sys.modules` and `LOADED_PLUGINS`."""
        module = ModuleType(self.module_name)
        module.__file__ = self.uri
        sys.modules[self.module_name] = module

        # Tracebacks and `inspect.getsource` read from linecache. An entry is (size, mtime, lines, path), and an mtime
        # of None stops linecache from reading the file again.
        lines = self.source.splitlines(keepends=True)
        linecache.cache[self.uri] = (len(self.source), None, lines, self.uri)

        LOADED_PLUGINS[self.module_name] = self
        code = compile(self.source, self.uri, "exec")
        exec(code, module.__dict__)


LOADED_PLUGINS: dict[str, Plugin] = {}  # the plug-ins that this process has run, by module name


def is_audiotok_code(definition: object) -> bool:
    """Return True for a class or function that is built into audiotok."""
    module_name = str(getattr(definition, "__module__", ""))
    return module_name.startswith("audiotok.")


def catching_plugin_errors(definition: object, failure: str) -> AbstractContextManager[None]:
    """Return a context manager that raises a plug-in's programming errors as AudiotokError, which is not retried.

    `definition` is the class or function that runs inside the context. If it is built into audiotok, the context does
    nothing. `failure` is the start of the error's message.
    """
    if is_audiotok_code(definition):
        return nullcontext()
    return wrap_plugin_errors(failure)


def load_plugin(uri: str) -> str:
    """Read and run a plug-in's file, and return `uri`. Any error is raised as ValueError, which pydantic reports."""
    try:
        with files.open_read(uri) as file:
            source = decode_source(file.read())
        Plugin(uri, source).run()
    except Exception as error:
        raise ValueError(f"{uri} failed: {type(error).__name__}: {error}") from error
    return uri
