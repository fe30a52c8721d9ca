"""What each layout says of a clip."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import pyarrow as pa

from audiotok.ingest.record import to_json
from audiotok.io.digests import digest_of
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.metadata_columns import MetadataColumns
from audiotok.outputs.exports.audio.write_clips import clip_file_stem
from audiotok.outputs.exports.output_folder import safe_file_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

REFERENCE_SECONDS = 3, 15

Voice = tuple[str | None, ...]  # a speaker, or None and the source of clips that have none


class LayoutMetadata(ABC):
    """Of a layout that has a file for each clip."""

    name: str  # with {} for the split
    inner = ""  # where the files lie in their split's folder

    def __init__(self, format: str) -> None:
        self._format = format
        self._flaws: Counter[str] = Counter()  # how many clips each warning is about

    def warnings(self) -> list[str]:
        return [f"{count:,} {flaw}" for flaw, count in self._flaws.items() if count]

    def listed_in(self, clip: Clip) -> str:
        """Return the name of the file that holds the clip's lines."""
        return self.name.format(safe_file_name(clip["split"]))

    def path(self, clip: Clip) -> str:
        return f"{safe_file_name(clip['split'])}/{self.inner}{clip_file_stem(clip['id'])}.{self._format}"

    @abstractmethod
    def lines(self, clip: Clip) -> list[str]:
        """With none, the clip is left out."""


class FolderMetadata(LayoutMetadata):
    name = "{}/metadata.jsonl"

    def __init__(self, format: str, version: Version) -> None:
        super().__init__(format)
        self._others = MetadataColumns(version)
        self._has_text = any(clip["captions"] for clip in version.rows("clips", ["captions"]))

    @property
    def schema(self) -> pa.Schema:
        names = ["file_name", "id", "text"] if self._has_text else ["file_name", "id"]
        return pa.schema(dict.fromkeys(names, pa.string()) | self._others.types(per_caption=True))

    def lines(self, clip: Clip) -> list[str]:
        start = {"file_name": self.path(clip).rpartition("/")[2], "id": clip["id"]}
        texts = ({"text": it} if self._has_text else {} for it in clip["captions"] or [""])
        return [to_json(start | text | self._others.of(clip, nth)) for nth, text in enumerate(texts)]


class LjspeechMetadata(LayoutMetadata):
    name, inner = "{}/metadata.csv", "wavs/"

    def lines(self, clip: Clip) -> list[str]:
        texts = [_on_one_line(caption).replace("|", "\u00a6") for caption in clip["captions"]]
        changed = "clips whose text had a line break or a |, which became a space or a \u00a6."
        quoted = "clips whose text opens with a quote, which a CSV reader misreads. For Piper, set `layout: piper`."
        self._flaws[changed] += texts != clip["captions"]
        self._flaws[quoted] += any(text.startswith('"') for text in texts)
        return [f"{clip_file_stem(clip['id'])}|{text}|{text}" for text in texts]


class PiperMetadata(LayoutMetadata):
    """Piper reads `id|text` with a CSV reader, or `id|speaker|text` for a model of several speakers."""

    name, inner = "{}/metadata.csv", "wavs/"

    def __init__(self, format: str, version: Version) -> None:
        super().__init__(format)
        speakers = {clip["speaker"] for clip in version.rows("clips", ["speaker", "captions"]) if clip["captions"]}
        self._has_speakers = len(speakers) > 1

    def lines(self, clip: Clip) -> list[str]:
        texts = list(map(_on_one_line, clip["captions"]))
        self._flaws["clips whose text had a line break, which became a space."] += texts != clip["captions"]
        start = [clip_file_stem(clip["id"])]
        if self._has_speakers and texts:
            self._flaws["clips with no speaker, which have their source's name for one."] += not clip["speaker"]
            start.append(_on_one_line(clip["speaker"] or clip["source"]))
        return [_as_csv([*start, text]) for text in texts]


class Qwen3Metadata(LayoutMetadata):
    """Qwen's trainer takes one speaker a run, so where there are several, each has files of its own."""

    name = "{}.jsonl"

    def __init__(self, format: str, version: Version, codec: str, root: str | None) -> None:
        super().__init__(format)
        self._codec, self._stored, self._root = codec, ArrayReader(version), f"{root.rstrip('/')}/" if root else ""
        self._best: dict[Voice, tuple[Any, ...]] = {}
        self._voices: set[Voice] = set()  # that have a line
        for clip in version.rows("clips", ["id", "source", "speaker", "split", "seconds", "captions"]):
            off = max(REFERENCE_SECONDS[0] - clip["seconds"], clip["seconds"] - REFERENCE_SECONDS[1], 0)
            rank = not clip["captions"], clip["split"] != "train", off, digest_of(clip["id"]), self.path(clip)
            self._best[_voice(clip)] = min(self._best.get(_voice(clip), rank), rank)
            if clip["captions"]:
                self._voices.add(_voice(clip))

    def warnings(self) -> list[str]:
        several = f"{len(self._voices):,} speakers, each in SPLIT.SPEAKER.jsonl, since Qwen's trainer takes one a run."
        return [*super().warnings(), *([several] if len(self._voices) > 1 else [])]

    def listed_in(self, clip: Clip) -> str:
        if len(self._voices) == 1:
            return super().listed_in(clip)
        is_plain = re.fullmatch(r"[a-z0-9_]{1,60}", clip["speaker"] or "")  # on file systems that ignore case too
        speaker = clip["speaker"] if is_plain else clip_file_stem(clip["speaker"] or f"source/{clip['source']}")
        return f"{safe_file_name(clip['split'])}.{speaker}.jsonl"

    def lines(self, clip: Clip) -> list[str]:
        """In ASCII, since the trainer opens the file in whatever encoding its machine has."""
        unnamed = "clips with no speaker, whose ref_audio is one clip of their source."
        self._flaws[unnamed] += bool(clip["captions"]) and not clip["speaker"]
        codes = self._stored.at(self._codec, clip[f"{self._codec}_at"], "tokens").tolist()
        rest = {"ref_audio": self._root + self._best[_voice(clip)][-1], "audio_codes": codes}
        return [json.dumps({"audio": self._root + self.path(clip), "text": it, **rest}) for it in clip["captions"]]


def _voice(clip: Clip) -> Voice:
    return (clip["speaker"],) if clip["speaker"] else (None, clip["source"])


def _on_one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _as_csv(cells: list[str]) -> str:
    csv.writer(line := io.StringIO(), delimiter="|", lineterminator="").writerow(cells)
    return line.getvalue()
