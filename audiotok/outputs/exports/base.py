"""The contract that every export keeps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from audiotok.errors import AudiotokError
from audiotok.io.export_overlap import ExportFolder
from audiotok.io.parquet_batches import read_batches
from audiotok.models.checkpoints import ModelPins
from audiotok.outputs.exports.input_overlap import check_no_input_overlap
from audiotok.outputs.exports.output_folder import (
    OutputFolder,
    open_output_folder,
    read_layout,
    read_layout_if_complete,
)
from audiotok.recipe import Location, Settings
from audiotok.store.versions import Version

StageDescriptions = Mapping[str, dict[str, Any]]  # what a version records of each, by its name


def with_warnings(summary: dict[str, Any], *warnings: str | None) -> dict[str, Any]:
    """Return an export's summary with these sentences as its one `warning`, if there are any."""
    text = " Also, ".join(filter(None, warnings))
    return summary | {"warning": text} if text else summary


class Export(Settings, ABC):
    """Streams a version into a trainer's format, in bounded memory and in the tables' row order.

    The same version gives the same bytes. A subclass holds its options and `write`; the folder's care is not its job.
    """

    format: str
    to: Location

    format_revision: ClassVar[int] = 1  # raise it when a folder that was written earlier should be written again

    @abstractmethod
    def lack(self, contents: set[str]) -> str | None:
        """Say what this format needs that a recipe with these contents does not make."""

    def check(self, stages: StageDescriptions) -> None:
        """Raise if it could not be written from these stages. A run asks before it encodes anything."""
        return None

    def prepare(self, stages: StageDescriptions, pins: ModelPins) -> None:
        """Check it, and pin whatever it takes from the hub. A run calls this."""
        self.check(stages)

    @abstractmethod
    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the files, and give what layout.json should say of them."""

    def sample_files(self) -> tuple[str, ...]:
        """Return names like those that it writes, so that a source whose pattern would find them is refused."""
        return ()

    def export_folder(self, *, is_project_folder: bool) -> ExportFolder:
        return ExportFolder(self.format, self.to, (*self.sample_files(), "layout.json"), is_project_folder)

    def _check_sources_are_spared(self, version: Version) -> None:
        """A run has checked its own recipe. But any version may be exported, and to any folder."""
        folder = self.export_folder(is_project_folder=True)
        check_no_input_overlap(folder, version.manifest["recipe"] | {"exports": [self.model_dump()]})
        if read_layout(self.destination(version)):
            batches = read_batches(version.table("clips"), ["audio"])
            folder.check_files(uri for batch in batches for uri in batch["audio"].unique().to_pylist())

    def destination(self, version: Version) -> str:
        return self.to.replace("{version}", str(version.number))

    def identity(self, version: Version) -> dict[str, Any]:
        return {
            "format": self.format,
            "version": version.number,
            "checksum": version.manifest["checksum"],
            "options": self.model_dump(exclude={"format", "to"}),
            **({"format_revision": self.format_revision} if self.format_revision > 1 else {}),
        }

    def already_there(self, version: Version) -> dict[str, Any] | None:
        """The summary of this very export, if its folder holds it whole."""
        layout = read_layout_if_complete(self.destination(version), self.identity(version))
        return layout and layout["summary"]

    def run(self, version: Version) -> dict[str, Any]:
        if lack := self.lack(set(version.manifest["contents"])):
            raise AudiotokError(f"The {self.format} export needs {lack}, which version {version.number} lacks.")
        self._check_sources_are_spared(version)
        models = {
            name: {key: value for key, value in stage.items() if key != "folder" and not key.endswith("_at")}
            for name, stage in version.stages.items()
        }
        with open_output_folder(self.destination(version), self.format) as folder:
            details = self.write(version, folder)
            folder.commit({**self.identity(version), "models": models, **details})
        return dict(details["summary"])

    def outcome(self, version: Version, summary: dict[str, Any], *, written: bool) -> dict[str, Any]:
        about = {"format": self.format, "to": self.destination(version), "written": written, **summary}
        return about | {"written": False, "empty": why} if (why := self.why_empty(summary)) else about

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        return None
