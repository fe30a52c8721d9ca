"""Warn when a plug-in has been edited in a way that its stage's fingerprint does not cover.

Such an edit may or may not change the results, and computing them again may take days. So the user decides.
"""

from collections.abc import Callable, Sequence
from typing import Any

from audiotok.io import files
from audiotok.recipe.plugins import is_audiotok_code
from audiotok.recipe.user_code import UserCode
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.base import Stage
from audiotok.stages.function_stage import FunctionStage

_NAMES_SHOWN = 5


class EditedCodeCheck:
    """Compares each plug-in stage's code and constants with those that its stored results were computed by."""

    def __init__(self, folder: str, entries: Sequence[StageGroup], has_results: Callable[[Stage[Any]], bool]) -> None:
        self.warnings: list[str] = []
        self._first_use: dict[str, dict[str, str]] = {}  # digests, by the URI of their record
        self._recomputed: dict[str, dict[str, str]] = {}
        stages = [(entry, stage) for entry in entries for stage in entry.stages]
        for entry, stage in stages:
            definition = stage.function if isinstance(stage, FunctionStage) else type(stage)
            if is_audiotok_code(definition):
                continue

            uri, digests = f"{folder}/{stage.kind}-{stage.fingerprint}-code.json", UserCode(definition).digests()
            recorded = files.read_json_or_empty(uri) if has_results(stage) else {}
            edited = [name for name in sorted(digests) if recorded.get(name, digests[name]) != digests[name]]
            if not recorded:
                self._first_use[uri] = digests
            elif entry.recompute:
                self._recomputed[uri] = digests
            elif edited:
                self.warnings.append(
                    f"The stage {entry.name} uses {', '.join(edited[:_NAMES_SHOWN])}, which changed after its stored "
                    f"results were computed. To compute them again, raise its `revision`, or recompute {entry.name}."
                )

    def record_first_use(self) -> None:
        for uri, digests in self._first_use.items():
            files.write_json(uri, digests)

    def record_recomputed(self) -> None:
        """Call this once the whole corpus has been through the stages."""
        for uri, digests in self._recomputed.items():
            files.write_json(uri, digests)
