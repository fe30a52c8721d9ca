"""The `audio` export: its options, and the layouts that have a file for each clip."""

from collections.abc import Iterator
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
from audiotok.outputs.exports.audio.write_clips import ClipAudio, write_clip_files
from audiotok.outputs.exports.base import StageDescriptions, with_warnings
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.outputs.exports.token_export import TokenExport, describe_codec
from audiotok.recipe import Name
from audiotok.store.versions import Version

MAX_PENDING_CLIPS, CLIPS_PER_JOB = 16_384, 64
BUFFERED_CHARACTERS = 4 << 20
QWEN3_RATE_HZ, QWEN3_CODEBOOKS = 24_000, 16


class AudioExport(TokenExport):
    layout: Literal["folder", "ljspeech", "piper", "webdataset", "qwen3"] = "folder"
    sample_rate: int | None = Field(None, ge=1000, le=384_000)
    audio_format: Literal["wav", "flac"] | None = None
    shard_mb: PositiveFloat = 500  # for webdataset
    audio_root: Name | None = None  # for qwen3, whose trainer opens each path as it stands

    format_revision: ClassVar[int] = 2

    @model_validator(mode="after")
    def _fits_layout(self) -> Self:
        if self.layout in ("ljspeech", "piper") and self.audio_format == "flac":
            raise ValueError(f"the {self.layout} layout holds WAV files")
        if self.layout == "qwen3" and self.sample_rate not in (None, QWEN3_RATE_HZ):
            raise ValueError(f"the qwen3 layout holds audio at {QWEN3_RATE_HZ} Hz")
        for key, layouts in {"codec": "webdataset qwen3", "shard_mb": "webdataset", "audio_root": "qwen3"}.items():
            if getattr(self, key) != type(self).model_fields[key].default and self.layout not in layouts.split():
                raise ValueError(f"`{key}` is of no use in the {self.layout} layout")
        return self

    def lack(self, contents: set[str]) -> str | None:
        if self.layout == "qwen3":
            return super().lack(contents)
        return None if "clips" in contents else "`sources`"

    def sample_files(self) -> tuple[str, ...]:
        clip = f"clip-0123456789ab.{self._file_format}"
        return {
            "folder": ("train/metadata.jsonl", f"train/{clip}"),
            "ljspeech": ("train/metadata.csv", f"train/wavs/{clip}"),
            "piper": ("train/metadata.csv", f"train/wavs/{clip}"),
            "webdataset": ("train-000000.tar",),
            "qwen3": ("train.jsonl", f"train/{clip}"),
        }[self.layout]

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        return None if summary["clips"] else f"the {self.layout} layout needs captions, and no clip has one"

    def check(self, stages: StageDescriptions) -> None:
        super().check(stages)
        if self.layout == "qwen3":
            stage = stages[name := self.codec_among(stages)]
            if (stage["codec"][0], len(stage["codebook_sizes"])) != ("qwen3", QWEN3_CODEBOOKS):
                raise AudiotokError(
                    f"The qwen3 layout needs all {QWEN3_CODEBOOKS} codebooks of Qwen/Qwen3-TTS-Tokenizer-12Hz, but the "
                    f"stage `{name}` is {describe_codec(stage)}. Change that, or name another with `codec`."
                )

    @property
    def _file_format(self) -> str:
        return self.audio_format or ("flac" if self.layout == "webdataset" else "wav")

    def _sound(self, version: Version, clip: Clip) -> ClipAudio:
        rate_hz = QWEN3_RATE_HZ if self.layout == "qwen3" else self.sample_rate or clip["sample_rate"]
        gain_db = clip[version.gain.name] if version.gain else None
        id, audio, cell, start_s, end_s, content = map(clip.__getitem__, ClipAudio._fields[:6])
        return ClipAudio(id, audio, cell, start_s, end_s, content, gain_db, rate_hz, self._file_format)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        self.check(version.stages)
        format = self._file_format
        codec = self.codec_among(version.stages) if version.column("tokens") else None
        signature = digest_of(version.manifest["checksum"], self.identity(version)["options"])
        card = AudioCardWriter(folder, version.manifest["clips"], signature)
        if self.layout == "webdataset":
            tars = write_tars(version, folder, partial(self._sound, version), codec, self.shard_mb * 1e6)
            warning = card.for_tars(tars.members, format, types_are_guessed=tars.types_are_guessed)
            return {"summary": with_warnings({"clips": tars.clips}, warning)}

        metadata, lists = self._metadata(version, codec), _Lists(folder)
        clips = self._write_files(version, folder, metadata, lists)
        warning = None
        if isinstance(metadata, FolderMetadata):
            paths = {split: lists.paths[metadata.listed_in({"split": split})] for split in version.manifest["clips"]}
            warning = card.for_folders(paths, metadata.schema, format)
        bare = sum(version.manifest["clips"].values()) - clips
        summary = {"clips": clips, "left_out": {"with no caption": bare} if bare else {}}
        return {"summary": with_warnings(summary, *metadata.warnings(), warning)}

    def _metadata(self, version: Version, codec: str | None) -> LayoutMetadata:
        if self.layout == "qwen3" and codec:
            return Qwen3Metadata(self._file_format, version, codec, self.audio_root)
        if self.layout == "ljspeech":
            return LjspeechMetadata(self._file_format)
        return (PiperMetadata if self.layout == "piper" else FolderMetadata)(self._file_format, version)

    def _write_files(self, version: Version, folder: OutputFolder, metadata: LayoutMetadata, lists: "_Lists") -> int:
        new: list[tuple[ClipAudio, Path]] = []
        clips = 0
        with bounded_thread_pool() as start:

            def write_new() -> None:
                for job in _jobs(new):
                    start(write_clip_files, job)
                new.clear()

            for clip in version.rows("clips"):
                if lines := metadata.lines(clip):
                    lists.add(metadata.listed_in(clip), lines)
                    sound, name, clips = self._sound(version, clip), metadata.path(clip), clips + 1
                    if not folder.keep(name, sound.signature):
                        new.append((sound, folder.draft(name, signature=sound.signature)))
                if len(new) == MAX_PENDING_CLIPS:
                    write_new()
            write_new()
        lists.flush()
        return clips


class _Lists:
    """The files that list the clips. There may be one for each of thousands of speakers, so none is held open."""

    def __init__(self, folder: OutputFolder) -> None:
        self.paths: dict[str, Path] = {}
        self._folder = folder
        self._waiting: dict[str, list[str]] = {}
        self._waiting_characters = 0

    def add(self, name: str, lines: list[str]) -> None:
        if name not in self.paths:
            self.paths[name] = self._folder.draft(name)
        self._waiting.setdefault(name, []).extend(lines)
        self._waiting_characters += sum(map(len, lines))
        if self._waiting_characters > BUFFERED_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        for name, lines in self._waiting.items():
            with self.paths[name].open("a", encoding="utf-8", newline="") as file:
                file.writelines(f"{line}\n" for line in lines)
        self._waiting, self._waiting_characters = {}, 0


def _jobs(new: list[tuple[ClipAudio, Path]]) -> Iterator[list[tuple[ClipAudio, Path]]]:
    """A recording's clips stay together, as do a table's or an archive's, so that it is read once."""
    job: list[tuple[ClipAudio, Path]] = []
    for sound, path in sorted(new, key=lambda it: it[0].audio):
        if len(job) >= CLIPS_PER_JOB and sound.audio != job[-1][0].audio:
            yield job
            job = []
        job.append((sound, path))
    yield from [job] if job else []
