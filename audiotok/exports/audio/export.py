"""The `audio` export and its layouts."""

import io
import json
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self, TextIO

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from audiotok.dataset.reader import Clip
from audiotok.errors import AudiotokError
from audiotok.exports.audio.sounds import Sound, key_of, write_sounds
from audiotok.exports.base import Stages
from audiotok.exports.extras import Extras
from audiotok.exports.folder import Folder, file_name
from audiotok.exports.parts import write_parts
from audiotok.exports.tokens import TokenExport, describe_codec
from audiotok.ingest.layout import has_role
from audiotok.io.digests import digest_of
from audiotok.io.threads import in_threads
from audiotok.settings import Name
from audiotok.store.arrays import Arrays
from audiotok.store.versions import Version

SORTED_CLIPS, JOB_CLIPS = 16_384, 64
QWEN3_RATE_HZ, QWEN3_CODEBOOKS = 24_000, 16
REFERENCE_SECONDS = 3, 15
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Audio(TokenExport):
    layout: Literal["folder", "ljspeech", "webdataset", "qwen3"] = "folder"
    sample_rate: int | None = Field(None, ge=1000, le=384_000)
    audio_format: Literal["wav", "flac"] | None = None
    shard_mb: PositiveFloat = 500  # for webdataset
    audio_root: Name | None = None  # for qwen3, whose trainer opens each path as it stands

    @model_validator(mode="after")
    def _fits_layout(self) -> Self:
        if self.layout == "ljspeech" and self.audio_format == "flac":
            raise ValueError("the ljspeech layout holds WAV files")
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

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        return None if summary["clips"] else f"the {self.layout} layout needs captions, and no clip has one"

    def check(self, stages: Stages) -> None:
        super().check(stages)
        if self.layout == "qwen3":
            stage = stages[name := self.codec_among(stages)]
            if (stage["codec"][0], len(stage["codebook_sizes"])) != ("qwen3", QWEN3_CODEBOOKS):
                raise AudiotokError(
                    f"The qwen3 layout needs all {QWEN3_CODEBOOKS} codebooks of Qwen/Qwen3-TTS-Tokenizer-12Hz, but the "
                    f"stage `{name}` is {describe_codec(stage)}. Change that, or name another with `codec`."
                )

    def _sound(self, version: Version, clip: Clip) -> Sound:
        rate_hz = QWEN3_RATE_HZ if self.layout == "qwen3" else self.sample_rate or clip["sample_rate"]
        format = self.audio_format or ("flac" if self.layout == "webdataset" else "wav")
        gain_db = clip[version.gain.name] if version.gain else None
        id, audio, cell, start_s, end_s, content = map(clip.__getitem__, Sound._fields[:6])
        return Sound(id, audio, cell, start_s, end_s, content, gain_db, rate_hz, format)

    def write(self, version: Version, folder: Folder) -> dict[str, Any]:
        self.check(version.stages)
        return {"summary": (self._write_tars if self.layout == "webdataset" else self._write_files)(version, folder)}

    def _path(self, clip: Clip) -> str:
        inner = "wavs/" * (self.layout == "ljspeech")
        return f"{file_name(clip['split'])}/{inner}{key_of(clip['id'])}.{self.audio_format or 'wav'}"

    def _write_files(self, version: Version, folder: Folder) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        table, lines_of = {
            "folder": ("{}/metadata.jsonl", self._folder_lines),
            "ljspeech": ("{}/metadata.csv", self._ljspeech_lines),
            "qwen3": ("{}.jsonl", self._qwen3_lines),
        }[self.layout]
        lines = lines_of(version, counts)
        new: list[tuple[Sound, Path]] = []
        with ExitStack() as stack, in_threads() as start:

            @cache
            def table_of(split: str) -> TextIO:
                return stack.enter_context(
                    folder.draft(table.format(file_name(split))).open("w", -1, "utf-8", newline="")
                )

            def write_new() -> None:
                for job in _jobs(new):
                    start(write_sounds, job)
                new.clear()

            for clip in version.rows("clips"):
                if not (own := lines(clip)):
                    counts["with no caption"] += 1
                    continue
                counts["clips"] += 1
                table_of(clip["split"]).writelines(f"{line}\n" for line in own)
                sound, name = self._sound(version, clip), self._path(clip)
                if not folder.keep(name, sound.signature):
                    new.append((sound, folder.draft(name, signature=sound.signature)))
                if len(new) == SORTED_CLIPS:
                    write_new()
            write_new()
        summary: dict[str, Any] = {"clips": counts.pop("clips", 0)}
        summary["left_out"] = {why: counts.pop(why) for why in ["with no caption"] if why in counts}
        warning = " ".join(f"{count:,} {what}." for what, count in counts.items())
        return summary | ({"warning": warning} if warning else {})

    def _folder_lines(self, version: Version, _counts: Counter[str]) -> Callable[[Clip], list[str]]:
        about = _describer(version)
        has_text = any(clip["captions"] for clip in version.rows("clips", ["captions"]))

        def lines(clip: Clip) -> list[str]:
            start = {"file_name": self._path(clip).rpartition("/")[2], "id": clip["id"]}
            texts = ({"text": it} if has_text else {} for it in clip["captions"] or [""])
            return [_encode(start | text | about(clip, nth)) for nth, text in enumerate(texts)]

        return lines

    def _ljspeech_lines(self, _version: Version, counts: Counter[str]) -> Callable[[Clip], list[str]]:
        def lines(clip: Clip) -> list[str]:
            texts = [" ".join(it.splitlines()).replace("|", "\u00a6") for it in clip["captions"]]
            if texts != clip["captions"]:
                counts["clips whose text had a line break or a |, which became a space or a \u00a6"] += 1
            return [f"{key_of(clip['id'])}|{text}|{text}" for text in texts]

        return lines

    def _qwen3_lines(self, version: Version, counts: Counter[str]) -> Callable[[Clip], list[str]]:
        codec, stored = self.codec_among(version.stages), Arrays(version)
        root = f"{self.audio_root.rstrip('/')}/" if self.audio_root else ""
        best: dict[tuple[str | None, ...], tuple[Any, ...]] = {}

        def voice(clip: Clip) -> tuple[str | None, ...]:
            return (clip["speaker"],) if clip["speaker"] else (None, clip["source"])

        for clip in version.rows("clips", ["id", "source", "speaker", "split", "seconds", "captions"]):
            off = max(REFERENCE_SECONDS[0] - clip["seconds"], clip["seconds"] - REFERENCE_SECONDS[1], 0)
            rank = not clip["captions"], clip["split"] != "train", off, digest_of(clip["id"]), self._path(clip)
            best[voice(clip)] = min(best.get(voice(clip), rank), rank)

        def lines(clip: Clip) -> list[str]:
            if clip["captions"] and not clip["speaker"]:
                counts["clips with no speaker, whose ref_audio is one clip of their source"] += 1
            codes = stored.at(codec, clip[f"{codec}_at"], "tokens").tolist()
            rest = {"ref_audio": root + best[voice(clip)][-1], "audio_codes": codes}
            return [json.dumps({"audio": root + self._path(clip), "text": it, **rest}) for it in clip["captions"]]

        return lines

    def _write_tars(self, version: Version, folder: Folder) -> dict[str, Any]:
        codec = self.codec_among(version.stages) if version.column("tokens") else None
        about = _describer(version)

        def rows() -> Iterator[tuple[str, Any]]:
            for clip in version.rows("clips"):
                captions = clip["captions"]
                text = {"text": captions[0] if len(captions) == 1 else captions} if captions else {}
                described = _encode({"id": clip["id"], **text, **about(clip, None)})
                yield (
                    file_name(clip["split"]),
                    (self._sound(version, clip), described, codec and clip[f"{codec}_at"], clip["seconds"]),
                )

        stage = version.stages[codec] if codec else {}
        token_bytes = 4 * len(stage.get("codebook_sizes", ())) * stage.get("frame_rate_hz", 0)

        def most_bytes(row: Any) -> float:
            sound, described, _, seconds = row
            return float((seconds + 0.5) * (2.01 * sound.rate_hz + token_bytes) + len(described.encode()) + 4096)

        def write_tar(path: Path, rows: Iterator[Any]) -> None:
            clips, stored = [(Sound(*sound), described, at) for sound, described, at, _ in rows], Arrays(version)
            with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "w") as tar:
                write_sounds([(clip[0], Path(scratch, str(nth))) for nth, clip in enumerate(clips)])
                for nth, (sound, described, at) in enumerate(clips):
                    with Path(scratch, str(nth)).open("rb") as file:
                        _add(tar, f"{key_of(sound.id)}.{sound.format}", file)
                    _add(tar, f"{key_of(sound.id)}.json", io.BytesIO(described.encode()))
                    if codec:
                        np.save(tokens := io.BytesIO(), stored.at(codec, at, "tokens").astype("<i4"))
                        _add(tar, f"{key_of(sound.id)}.tokens.npy", tokens)

        room = self.shard_mb * 1e6 - tarfile.RECORDSIZE - 1024
        return {
            "clips": write_parts(folder, rows(), room, ".tar", stage.get("folder"), write_tar, most_bytes, digits=6)
        }


def _add(tar: tarfile.TarFile, name: str, file: BinaryIO) -> None:
    member = tarfile.TarInfo(name)
    member.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    tar.addfile(member, file)


def _jobs(new: list[tuple[Sound, Path]]) -> Iterator[list[tuple[Sound, Path]]]:
    """A recording's clips stay together, as do a table's or an archive's, so that it is read once."""
    job: list[tuple[Sound, Path]] = []
    for sound, path in sorted(new, key=lambda it: it[0].audio):
        if len(job) >= JOB_CLIPS and sound.audio != job[-1][0].audio:
            yield job
            job = []
        job.append((sound, path))
    yield from [job] if job else []


def _describer(version: Version) -> Callable[[Clip, int | None], dict[str, Any]]:
    """Its function gives a clip's other columns, for one of its captions or for all.

    A table's column is renamed where a reader of the export would take it for the audio, the text or a span.
    """
    values = [it for it in version.columns if not it.is_array]
    taken = {"id", "seconds", *(it.name for it in values)}
    extras = Extras(version, lambda name: name in taken or has_role(name))

    def describe(clip: Clip, nth: int | None) -> dict[str, Any]:
        cells = {it.name: clip[it.name] for it in values}
        if nth is not None:
            cells |= {it.name: (cells[it.name] or [None])[nth] for it in values if it.per_caption}
        return {"speaker": clip["speaker"], "seconds": clip["seconds"], **extras.of(clip), **cells}

    return describe
