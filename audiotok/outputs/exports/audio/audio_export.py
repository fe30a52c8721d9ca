"""The `audio` export, which writes a version's clips as audio files with their text.

The `layout` option chooses the arrangement of the files. The `webdataset` layout packs the clips into tar files. Every
other layout has one audio file for each clip, and metadata files that list the clips.

A version is one immutable snapshot of a dataset, and its manifest is the JSON file that describes it. A stage is a
computation that runs on every clip, such as a codec. A recording is the original audio that a clip was taken from. A
dataset card is a README.md that tells Hugging Face `datasets` how to load the files. A signature is a hash of
everything that a file is made from.

`folder.draft(name)` adds a file to the export, and returns the local path at which to write it. The file layout.json,
which every export has, lists the written files. It is unrelated to the `layout` option.
"""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from audiotok.errors import AudiotokError
from audiotok.io.digests import digest_of
from audiotok.io.thread_pool import bounded_thread_pool
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.hf_datasets import AudioCardWriter
from audiotok.outputs.exports.audio.metadata import (
    FolderMetadata,
    LayoutMetadata,
    LjspeechMetadata,
    PiperMetadata,
    Qwen3Metadata,
)
from audiotok.outputs.exports.audio.webdataset import write_tars
from audiotok.outputs.exports.audio.write_clips import ClipAudio, describe_clip_audio, split_into_jobs, write_clip_files
from audiotok.outputs.exports.base import StageDescriptions, with_warnings
from audiotok.outputs.exports.card_fields import CardFields
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.outputs.exports.token_export import TokenExport, describe_codec
from audiotok.recipe import Name
from audiotok.store.versions import Version

MAX_PENDING_CLIPS = 16_384  # This many clips are collected and sorted by recording before they are written.
BUFFERED_CHARACTERS = 4 << 20  # Metadata lines are written to their files when this much text is waiting.
QWEN3_RATE_HZ = 24_000
QWEN3_CODEBOOKS = 16

# These options apply only to some layouts.
_LAYOUTS_BY_OPTION = {
    "codec": ("webdataset", "qwen3"),
    "shard_mb": ("webdataset",),
    "audio_root": ("qwen3",),
    "card": ("folder", "webdataset"),
}


class AudioExport(TokenExport):
    """The export of the clips as mono 16-bit audio. The webdataset and qwen3 layouts also include codec tokens."""

    layout: Literal["folder", "ljspeech", "piper", "webdataset", "qwen3"] = "folder"
    sample_rate: int | None = Field(None, ge=1000, le=384_000)  # by default, each clip's own
    audio_format: Literal["wav", "flac"] | None = None  # by default, FLAC in tar files and otherwise WAV
    shard_mb: PositiveFloat = 500  # the maximum size of a tar file
    audio_root: Name | None = None  # a prefix for the paths in the qwen3 layout, whose trainer opens them as written
    card: CardFields | None = None

    format_revision: ClassVar[int] = 2
    added_options = ("card",)

    @model_validator(mode="after")
    def _check_options_fit_layout(self) -> Self:
        """Raise ValueError if the layout cannot have this audio format or sample rate, or ignores a set option."""
        if self.layout in ("ljspeech", "piper") and self.audio_format == "flac":
            raise ValueError(f"the {self.layout} layout holds WAV files")
        if self.layout == "qwen3" and self.sample_rate not in (None, QWEN3_RATE_HZ):
            raise ValueError(f"the qwen3 layout holds audio at {QWEN3_RATE_HZ} Hz")
        for option, layouts in _LAYOUTS_BY_OPTION.items():
            is_set = getattr(self, option) != type(self).model_fields[option].default
            if is_set and self.layout not in layouts:
                raise ValueError(f"`{option}` is of no use in the {self.layout} layout")
        return self

    def lack(self, contents: set[str]) -> str | None:
        """Return a phrase that names what the export needs and the recipe lacks, or None if nothing is missing.

        `contents` names what the recipe produces, such as "clips", "pairs", "codec" or "mel".
        """
        if self.layout == "qwen3":  # Only this layout requires a codec.
            return super().lack(contents)
        return None if "clips" in contents else "`sources`"

    def sample_files(self) -> tuple[str, ...]:
        """Return typical names of the files that this layout writes."""
        clip_file = f"clip-0123456789ab.{self._file_format}"
        files_by_layout = {
            "folder": ("train/metadata.jsonl", f"train/{clip_file}"),
            "ljspeech": ("train/metadata.csv", f"train/wavs/{clip_file}"),
            "piper": ("train/metadata.csv", f"train/wavs/{clip_file}"),
            "webdataset": ("train-000000.tar",),
            "qwen3": ("train.jsonl", f"train/{clip_file}"),
        }
        return files_by_layout[self.layout]

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        """Return the reason why the export is empty, or None if the `summary` from `write` counts any clips."""
        return None if summary["clips"] else f"the {self.layout} layout needs captions, and no clip has one"

    def check(self, stages: StageDescriptions) -> None:
        """Raise if the `codec` option names no codec, or the qwen3 layout would get tokens of the wrong codec."""
        super().check(stages)
        if self.layout != "qwen3":
            return
        stage_name = self.codec_among(stages)
        stage = stages[stage_name]
        codec_kind = stage["codec"][0]  # The list is [kind, revision].
        if codec_kind != "qwen3" or len(stage["codebook_sizes"]) != QWEN3_CODEBOOKS:
            raise AudiotokError(
                f"The qwen3 layout needs all {QWEN3_CODEBOOKS} codebooks of Qwen/Qwen3-TTS-Tokenizer-12Hz, but the "
                f"stage `{stage_name}` is {describe_codec(stage)}. Change that, or name another with `codec`."
            )

    @property
    def _file_format(self) -> str:
        """Return "wav" or "flac": the `audio_format` option, or else the default of the layout."""
        if self.audio_format:
            return self.audio_format
        return "flac" if self.layout == "webdataset" else "wav"

    def _describe_audio(self, version: Version, clip: Clip) -> ClipAudio:
        """Return where a clip's audio is, and the gain, the sample rate and the format to write it with."""
        default_rate_hz = QWEN3_RATE_HZ if self.layout == "qwen3" else clip["sample_rate"]
        return describe_clip_audio(version, clip, self.sample_rate or default_rate_hz, self._file_format)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the clips in the chosen layout, and return {"summary": the counts and warnings}, for layout.json."""
        self.check(version.stages)
        codec = self.codec_among(version.stages) if version.column("tokens") else None
        # The dataset card includes this hash, so that `datasets` does not reuse its cache of an older export.
        signature = digest_of(version.manifest["checksum"], self.identity(version)["options"])
        card_writer = AudioCardWriter(folder, version.manifest["clips"], signature, self.card)
        if self.layout == "webdataset":
            return {"summary": self._write_tar_layout(version, folder, codec, card_writer)}
        return {"summary": self._write_file_layout(version, folder, codec, card_writer)}

    def _write_tar_layout(
        self, version: Version, folder: OutputFolder, codec: str | None, card_writer: AudioCardWriter
    ) -> dict[str, Any]:
        """Write the tar files and, if needed, a dataset card. Return the count `clips` and any `warning`."""
        describe_audio = partial(self._describe_audio, version)
        tars = write_tars(version, folder, describe_audio, codec, max_tar_bytes=self.shard_mb * 1e6)
        card_warning = card_writer.write_for_tars(
            tars.member_types, self._file_format, types_can_be_inferred=tars.types_can_be_inferred
        )
        return with_warnings({"clips": tars.clip_count}, card_warning)

    def _write_file_layout(
        self, version: Version, folder: OutputFolder, codec: str | None, card_writer: AudioCardWriter
    ) -> dict[str, Any]:
        """Write an audio file for each clip, the metadata files and, if the `folder` layout needs one, a dataset card.

        Return the export's summary: `clips` is the number written, `left_out` counts the others by reason, and
        `warning` is present if there is one.
        """
        metadata = self._layout_metadata(version, codec)
        metadata_files = _MetadataFiles(folder)
        clip_count = self._write_clips(version, folder, metadata, metadata_files)

        counts_by_split = version.manifest["clips"]
        card_warning = None
        if isinstance(metadata, FolderMetadata):
            metadata_path_by_split = {
                split: metadata_files.paths[metadata.file_of_split(split)] for split in counts_by_split
            }
            card_warning = card_writer.write_for_folders(metadata_path_by_split, metadata.schema, self._file_format)

        uncaptioned_count = sum(counts_by_split.values()) - clip_count
        left_out = {"with no caption": uncaptioned_count} if uncaptioned_count else {}
        return with_warnings({"clips": clip_count, "left_out": left_out}, *metadata.warnings(), card_warning)

    def _layout_metadata(self, version: Version, codec: str | None) -> LayoutMetadata:
        """Return the object that names the files and formats the metadata lines of this layout."""
        if self.layout == "qwen3" and codec:
            return Qwen3Metadata(self._file_format, version, codec, self.audio_root)
        if self.layout == "ljspeech":
            return LjspeechMetadata(self._file_format)
        if self.layout == "piper":
            return PiperMetadata(self._file_format, version)
        return FolderMetadata(self._file_format, version)

    def _write_clips(
        self, version: Version, folder: OutputFolder, metadata: LayoutMetadata, metadata_files: "_MetadataFiles"
    ) -> int:
        """Write each clip's metadata lines and audio file, and return the number of clips in the export.

        An audio file of the previous export is kept if it is unchanged. A clip that has no lines is left out.
        """
        pending: list[tuple[ClipAudio, Path]] = []  # the audio files still to write, with their local paths
        clip_count = 0
        with bounded_thread_pool() as submit:

            def submit_pending() -> None:
                """Have the threads write the audio files that have been collected so far."""
                for job in split_into_jobs(pending):
                    submit(write_clip_files, job)
                pending.clear()

            for clip in version.rows("clips"):
                lines = metadata.lines(clip)
                if not lines:
                    continue
                clip_count += 1
                metadata_files.append(metadata.file_of_clip(clip), lines)

                audio = self._describe_audio(version, clip)
                file_name = metadata.path(clip)
                if not folder.keep(file_name, audio.signature):
                    pending.append((audio, folder.draft(file_name, signature=audio.signature)))
                if len(pending) == MAX_PENDING_CLIPS:
                    submit_pending()
            submit_pending()
        metadata_files.flush()
        return clip_count


class _MetadataFiles:
    """A buffered writer of the files that list the clips.

    There may be a file for each of thousands of speakers, so none of them is held open.
    """

    def __init__(self, folder: OutputFolder) -> None:
        self.paths: dict[str, Path] = {}  # the local path of each file, by its name in the export
        self._folder = folder
        self._buffered_lines: dict[str, list[str]] = {}  # by the file's name in the export
        self._buffered_characters = 0

    def append(self, name: str, lines: list[str]) -> None:
        """Buffer lines for the file `name`, adding it to the export if it is new. Flush if the buffer is full."""
        if name not in self.paths:
            self.paths[name] = self._folder.draft(name)
        self._buffered_lines.setdefault(name, []).extend(lines)
        self._buffered_characters += sum(map(len, lines))
        if self._buffered_characters > BUFFERED_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        """Append all buffered lines to their files, and empty the buffer."""
        for name, lines in self._buffered_lines.items():
            with self.paths[name].open("a", encoding="utf-8", newline="") as file:
                file.writelines(f"{line}\n" for line in lines)
        self._buffered_lines = {}
        self._buffered_characters = 0
