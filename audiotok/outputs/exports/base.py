"""The base class of every export.

An export writes one version in a format that a trainer reads. A version is an immutable snapshot of a dataset, which
a run of a recipe has published. A stage is a part of the recipe that computes columns, such as a codec's tokens.

The store is the folder that keeps the versions, and a version's manifest is the JSON file that describes it. A source
is a table or a folder that the recipe reads. An export's summary is a small dict of counts, such as `{"clips": 120}`.
Its identity is everything that its files depend on. The file `layout.json` in the export's folder records both.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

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
from audiotok.recipe.selection import Selection
from audiotok.store.selection import open_selected_version, select_clips
from audiotok.store.versions import Version

# Maps each stage's name in the recipe to its description, such as a codec's `codebook_sizes` and `frame_rate_hz`.
StageDescriptions = Mapping[str, dict[str, Any]]


def with_warnings(summary: dict[str, Any], *warnings: str | None) -> dict[str, Any]:
    """Return an export's summary with these sentences joined under the key `warning`, if there are any."""
    text = " Also, ".join(warning for warning in warnings if warning)
    if not text:
        return summary
    return summary | {"warning": text}


class Export(Settings, ABC):
    """The base class of a format in which a version of a dataset can be written.

    A subclass is a frozen pydantic model. Its fields are the options that a user sets in the recipe, beside `format`
    and `to`. This file is a complete plug-in:

        from audiotok.outputs.exports import EXPORTS, Export

        class CaptionsExport(Export):
            separator: str = ","

            def lack(self, contents):
                return None if "clips" in contents else "`sources`"

            def write(self, version, folder):
                lines = 0
                with folder.draft("captions.txt").open("w", encoding="utf-8") as file:
                    for clip in version.rows("clips", ["id", "captions"]):
                        print(clip["id"], *clip["captions"], sep=self.separator, file=file)
                        lines += 1
                return {"summary": {"lines": lines}}

        EXPORTS["captions"] = CaptionsExport

    The user lists the file in the recipe's `plugins`, and adds `{format: captions, to: out/captions}` to its `exports`.

    A subclass must implement two methods:

    - `lack` says whether the recipe produces what the format needs.
    - `write` writes the files and returns a summary. Its docstring says how to read the version.

    A subclass may override these:

    - `check` refuses unsuitable stages before a run spends time on encoding.
    - `prepare` does the same, and also pins any model that the export downloads.
    - `sample_files` gives typical file names, so that the next run cannot take the export for input.
    - `takes_clips` is False for an export that does not write clips, which then refuses `select`.
    - `why_empty` explains an export that has no rows.
    - `identity` adds anything but the version and the options that the output depends on.
    - `format_revision` makes existing exports out of date when the format changes.

    A subclass must follow these rules:

    - Write the same bytes for the same version and options. Use no timestamps and no unseeded randomness.
    - Keep the order of the version's rows, and stream them, because a version may be larger than memory.
    - Write only to paths that `folder.draft` returns, and never to `to` itself.
    - Raise `audiotok.errors.AudiotokError` for a problem that the user can fix.

    The base class does the rest. If the user sets `select`, `write` gets a version with only those clips. The base
    class skips an export that is up to date, uploads the files if `to` is on S3, and writes `layout.json`, which lists
    them. It replaces the previous export only after `write` has succeeded. It removes that export's leftover files, and
    never replaces or removes a file that the user wrote or edited.
    """

    format: str  # the class's key in EXPORTS
    to: Location  # a local folder or an S3 URI, in which "{version}" stands for the version's number
    select: Selection | None = None  # the clips to export, if not all

    format_revision: ClassVar[int] = 1  # Raise this when folders that were written earlier should be written again.
    # Options that earlier releases lacked. They are in the identity only if set, so older folders stay up to date.
    added_options: ClassVar[tuple[str, ...]] = ()

    @property
    def takes_clips(self) -> bool:
        """Return True if the export writes the version's clips, and so can write a selection of them."""
        return True

    @property
    def selection(self) -> Selection | None:
        """Return `select`, unless that is a plug-in's own option of the same name."""
        return self.select if isinstance(self.select, Selection) else None

    @model_validator(mode="after")
    def _check_selection_has_effect(self) -> Self:
        if self.selection and not self.takes_clips:
            raise ValueError(f"`select` is for an export of clips, which this {self.format} export is not")
        return self

    @abstractmethod
    def lack(self, contents: set[str]) -> str | None:
        """Return a phrase that names what this format needs and the recipe lacks, or None if nothing is missing.

        `contents` says what the recipe produces. It holds "clips" if the recipe has `sources`, "pairs" if it has
        preference pairs, "tokens" if those come with ready-made tokens, and the kind of each stage, such as "codec" or
        "mel". The phrase completes the sentence "The export needs ...", as "`sources` and the codec stage" does.
        """

    def check(self, stages: StageDescriptions) -> None:
        """Raise AudiotokError if the export cannot be written from these stages. A run checks before it encodes."""
        return None

    def prepare(self, stages: StageDescriptions, pins: ModelPins) -> None:
        """Check the stages at the start of a run.

        A subclass that downloads from the Hugging Face Hub also calls `pins.find` here. That records the model's commit
        in the store, so that later runs use the same files.
        """
        self.check(stages)

    @abstractmethod
    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the export's files, and return a dict of JSON values to add to layout.json.

        The dict must have the key "summary", whose value is a small dict such as `{"clips": 120}`. That goes into the
        run's summary. If it has a "warning", that sentence is shown to the user.

        To read the version:

        - `version.rows("clips", columns)` yields a dict for each clip. Columns include `id`, `split`, `captions`,
          `speaker`, `seconds` and `audio` (the file's URI). Leave out `columns` to read all of them.
        - `version.rows("pairs")` yields each preference pair, with its `split`, `chosen` and `rejected`.
        - `version.manifest["clips"]` maps each split to its number of clips.
        - `version.stages` maps each stage's name to its description.
        - `audiotok.store.array_reader.ArrayReader(version).of(clip, "tokens")` reads one of a clip's arrays. The clip's
          row must include the column `STAGE_at` of the stage that made the array, such as `codec_at`.

        To write a file:

        - `folder.draft(name, **about)` returns the local path at which to write the file `name`, such as "train/0.bin".
          The keyword arguments are recorded for that file in layout.json.
        - `folder.keep(name, signature)` returns True and keeps the previous export's file, if that was drafted with
          the same `signature=`. Use it to avoid writing an unchanged file again.
        """

    def sample_files(self) -> tuple[str, ...]:
        """Return typical names of the export's files. A recipe whose sources would match any of them is refused."""
        return ()

    def export_folder(self, *, is_project_folder: bool) -> ExportFolder:
        """Describe where the export goes, for the checks that keep it apart from a run's inputs.

        Normally no input may be inside the export's folder. `is_project_folder` is True for a folder that also holds
        the recipe or the store. In such a folder, an input is refused only if the export wrote it.
        """
        return ExportFolder(self.format, self.to, (*self.sample_files(), "layout.json"), is_project_folder)

    def _check_no_overlap_with_sources(self, version: Version) -> None:
        """Raise if the export would overwrite the version's inputs, or be read as one of them.

        The inputs are the paths in the version's recipe, and the audio files of its clips. A run has already checked
        its own recipe, but `audiotok export` can write any version to any folder.
        """
        folder = self.export_folder(is_project_folder=True)
        recipe = version.manifest["recipe"] | {"exports": [self.model_dump()]}
        check_no_input_overlap(folder, recipe)

        has_previous_export = read_layout(self.destination(version)) is not None
        if has_previous_export:  # Its files are about to be replaced, and the version's clips might be among them.
            batches = read_batches(version.table("clips"), ["audio"])
            audio_uris = (uri for batch in batches for uri in batch["audio"].unique().to_pylist())
            folder.check_files(audio_uris)

    def destination(self, version: Version) -> str:
        """Return `to`, with the version's number in place of "{version}"."""
        return self.to.replace("{version}", str(version.number))

    def identity(self, version: Version) -> dict[str, Any]:
        """Return everything that the output depends on. A folder whose layout.json has these values is up to date."""
        identity: dict[str, Any] = {
            "format": self.format,
            "version": version.number,
            "checksum": version.manifest["checksum"],
            "options": self.model_dump(exclude={"format", "to"}),
        }
        if self.select is None:  # Earlier releases had no such option, and their folders stay up to date.
            del identity["options"]["select"]
        for name in self.added_options:
            if not getattr(self, name):
                del identity["options"][name]
        if self.format_revision > 1:  # Revision 1 is never recorded, so folders without this key stay up to date.
            identity["format_revision"] = self.format_revision
        return identity

    def already_there(self, version: Version) -> dict[str, Any] | None:
        """Return the recorded summary if the destination holds this export, complete and up to date, or else None."""
        layout = read_layout_if_complete(self.destination(version), self.identity(version))
        return layout["summary"] if layout else None

    def run(self, version: Version) -> dict[str, Any]:
        """Write the export, even if it is up to date, and return its summary.

        Raise if the version lacks what the format needs, or if the export would overlap with the version's inputs.
        Otherwise call `write`, move the new files into place, and record the identity and the stages in layout.json.
        """
        if missing := self.lack(set(version.manifest["contents"])):
            raise AudiotokError(f"The {self.format} export needs {missing}, which version {version.number} lacks.")
        self._check_no_overlap_with_sources(version)

        description_by_stage = {name: self._describe_stage(stage) for name, stage in version.stages.items()}
        with open_output_folder(self.destination(version), self.format) as folder:
            layout_details = self._write_selected(version, folder)
            folder.commit({**self.identity(version), "models": description_by_stage, **layout_details})
        return dict(layout_details["summary"])

    def _describe_stage(self, stage: dict[str, Any]) -> dict[str, Any]:
        """Return a stage's description for layout.json, without the keys that say where it is in the store."""
        return {key: value for key, value in stage.items() if key != "folder" and not key.endswith("_at")}

    def _write_selected(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Call `write` on the clips that `select` takes, and add the clips that it left out to the summary."""
        if not self.selection:
            return self.write(version, folder)
        selected = select_clips(version, self.selection)
        if not len(selected.rows):
            counts = ", ".join(f"{count:,} {reason}" for reason, count in selected.left_out.items())
            raise AudiotokError(f"The {self.format} export to {self.to} would have no clip: it leaves out {counts}.")
        with open_selected_version(version, selected) as view:
            layout_details = self.write(view, folder)
        summary = layout_details["summary"]
        left_out = selected.left_out | summary.get("left_out", {})
        summary = with_warnings(summary | {"left_out": left_out}, summary.get("warning"), *selected.warnings)
        return layout_details | {"summary": summary}

    def outcome(self, version: Version, summary: dict[str, Any], *, written: bool) -> dict[str, Any]:
        """Return this export's item in the run's summary: `format`, `to`, `written` and the keys of `summary`.

        `written` is False if the export was already up to date. An export with no rows also counts as not written, and
        has the reason under `empty`.
        """
        outcome = {"format": self.format, "to": self.destination(version), "written": written, **summary}
        if empty_reason := self.why_empty(summary):
            outcome |= {"written": False, "empty": empty_reason}
        return outcome

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        """Return the reason why the export has no rows, or None if it has some. `summary` is the one from `write`."""
        return None
