"""Warn when a plug-in stage's code was edited but its fingerprint stayed the same, so that old results are reused.

Such an edit may or may not change the results, and computing them again may take days. So the user decides.

Terms:

- A plug-in is a user's Python file that the recipe lists.
- A stage group is one entry of the recipe's `stages`, such as `codec`, with the stages that it stands for.
- A stage's fingerprint is a hash of everything that defines its results, such as its settings and model.
- A digest is a hash of one function's code or of one constant's value.
"""

from collections.abc import Callable, Sequence
from typing import Any

from audiotok.io import files
from audiotok.recipe.plugins import is_audiotok_code
from audiotok.recipe.user_code import UserCode
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.base import Stage
from audiotok.stages.function_stage import FunctionStage

_MAX_NAMES_SHOWN = 5


class EditedCodeCheck:
    """A comparison of each plug-in stage's code with the code that computed its stored results.

    For each such stage, a JSON file in `folder` records a digest of every function and constant that the stage uses.
    """

    def __init__(self, folder: str, groups: Sequence[StageGroup], has_results: Callable[[Stage[Any]], bool]) -> None:
        """Compare each plug-in stage's digests with the recorded ones, and fill `warnings`. Nothing is written yet.

        A stage that has no recorded digests, or that is being recomputed, gets no warning. Its digests are kept for
        `record_first_use` or `record_recomputed` to write. `has_results` says whether a stage has stored results.
        """
        self.warnings: list[str] = []
        # Both map the URI of a stage's JSON file to the digests that are to be written there.
        self._first_use: dict[str, dict[str, str]] = {}
        self._recomputed: dict[str, dict[str, str]] = {}
        self.edited_and_recomputed: list[Stage[Any]] = []
        for group in groups:
            for stage in group.stages:
                definition = stage.function if isinstance(stage, FunctionStage) else type(stage)
                if is_audiotok_code(definition):
                    continue
                uri = f"{folder}/{stage.kind}-{stage.fingerprint}-code.json"
                current_digests = UserCode(definition).digests()
                recorded_digests = files.read_json_or_empty(uri) if has_results(stage) else {}
                if not recorded_digests:
                    self._first_use[uri] = current_digests
                elif group.recompute:
                    self._recomputed[uri] = current_digests
                    if _edited_names(recorded_digests, current_digests):
                        self.edited_and_recomputed.append(stage)
                else:
                    self._warn_of_edits(group.name, recorded_digests, current_digests)

    def _warn_of_edits(self, group_name: str, recorded: dict[str, str], current: dict[str, str]) -> None:
        """Add a warning if any digest changed. Both dicts map the name of a function or constant to its digest."""
        if edited_names := _edited_names(recorded, current):
            shown_names = ", ".join(edited_names[:_MAX_NAMES_SHOWN])
            self.warnings.append(
                f"The stage {group_name} uses {shown_names}, which changed after its stored "
                f"results were computed. To compute them again, raise its `revision`, or recompute {group_name}."
            )

    def record_first_use(self) -> None:
        """Write the digests of the stages that have no stored results, or no recorded digests, yet."""
        for uri, digests in self._first_use.items():
            files.write_json(uri, digests)

    def record_recomputed(self) -> None:
        """Write the digests of the recomputed stages. Call this once the whole corpus has been through them."""
        for uri, digests in self._recomputed.items():
            files.write_json(uri, digests)


def _edited_names(recorded: dict[str, str], current: dict[str, str]) -> list[str]:
    return [name for name in sorted(current) if name in recorded and recorded[name] != current[name]]
