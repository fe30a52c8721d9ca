"""What each layout says of a clip."""

import json
from abc import ABC, abstractmethod
from typing import Any

from audiotok.dataset.reader import Clip
from audiotok.exports.audio.rendering import key_of
from audiotok.exports.extras import Extras
from audiotok.exports.folder import file_name
from audiotok.ingest.layout import has_role
from audiotok.ingest.records import to_json
from audiotok.io.digests import digest_of
from audiotok.store.arrays import Arrays
from audiotok.store.versions import Version

REFERENCE_SECONDS = 3, 15


class OtherColumns:
    """A table's column is renamed where a reader of the export would take it for the audio, the text or a span."""

    def __init__(self, version: Version) -> None:
        self._values = [it for it in version.columns if not it.is_array]
        taken = {"id", "seconds", *(it.name for it in self._values)}
        self._extras = Extras(version, lambda name: name in taken or has_role(name))

    def of(self, clip: Clip, caption: int | None = None) -> dict[str, Any]:
        """For one of its captions, or for all."""
        cells = {it.name: clip[it.name] for it in self._values}
        if caption is not None:
            cells |= {it.name: (cells[it.name] or [None])[caption] for it in self._values if it.per_caption}
        return {"speaker": clip["speaker"], "seconds": clip["seconds"], **self._extras.of(clip), **cells}


class Metadata(ABC):
    """Of a layout that has a file for each clip."""

    name: str  # with {} for the split
    inner = ""  # where the files lie in their split's folder
    flaw = ""  # what a warning says of the clips that are `flawed`

    def __init__(self, format: str) -> None:
        self.flawed, self._format = 0, format

    def path(self, clip: Clip) -> str:
        return f"{file_name(clip['split'])}/{self.inner}{key_of(clip['id'])}.{self._format}"

    @abstractmethod
    def lines(self, clip: Clip) -> list[str]:
        """With none, the clip is left out."""


class FolderMetadata(Metadata):
    name = "{}/metadata.jsonl"

    def __init__(self, format: str, version: Version) -> None:
        super().__init__(format)
        self._others = OtherColumns(version)
        self._has_text = any(clip["captions"] for clip in version.rows("clips", ["captions"]))

    def lines(self, clip: Clip) -> list[str]:
        start = {"file_name": self.path(clip).rpartition("/")[2], "id": clip["id"]}
        texts = ({"text": it} if self._has_text else {} for it in clip["captions"] or [""])
        return [to_json(start | text | self._others.of(clip, nth)) for nth, text in enumerate(texts)]


class LjspeechMetadata(Metadata):
    name, inner = "{}/metadata.csv", "wavs/"
    flaw = "clips whose text had a line break or a |, which became a space or a \u00a6"

    def lines(self, clip: Clip) -> list[str]:
        texts = [" ".join(it.splitlines()).replace("|", "\u00a6") for it in clip["captions"]]
        self.flawed += texts != clip["captions"]
        return [f"{key_of(clip['id'])}|{text}|{text}" for text in texts]


class Qwen3Metadata(Metadata):
    name = "{}.jsonl"
    flaw = "clips with no speaker, whose ref_audio is one clip of their source"

    def __init__(self, format: str, version: Version, codec: str, root: str | None) -> None:
        super().__init__(format)
        self._codec, self._stored, self._root = codec, Arrays(version), f"{root.rstrip('/')}/" if root else ""
        self._best: dict[tuple[str | None, ...], tuple[Any, ...]] = {}
        for clip in version.rows("clips", ["id", "source", "speaker", "split", "seconds", "captions"]):
            off = max(REFERENCE_SECONDS[0] - clip["seconds"], clip["seconds"] - REFERENCE_SECONDS[1], 0)
            rank = not clip["captions"], clip["split"] != "train", off, digest_of(clip["id"]), self.path(clip)
            self._best[_voice(clip)] = min(self._best.get(_voice(clip), rank), rank)

    def lines(self, clip: Clip) -> list[str]:
        """In ASCII, since the trainer opens the file in whatever encoding its machine has."""
        self.flawed += bool(clip["captions"]) and not clip["speaker"]
        codes = self._stored.at(self._codec, clip[f"{self._codec}_at"], "tokens").tolist()
        rest = {"ref_audio": self._root + self._best[_voice(clip)][-1], "audio_codes": codes}
        return [json.dumps({"audio": self._root + self.path(clip), "text": it, **rest}) for it in clip["captions"]]


def _voice(clip: Clip) -> tuple[str | None, ...]:
    return (clip["speaker"],) if clip["speaker"] else (None, clip["source"])
