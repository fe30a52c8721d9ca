"""Answer the review page's requests, for one store and its edits file. `server.py` connects them to HTTP."""

import math
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.ingest.edits.read_edits import Edit, Edits, is_delimited, read_edits
from audiotok.ingest.edits.save_edits import CellChange, save_changes
from audiotok.io import files
from audiotok.outputs.report.page import dataset_name
from audiotok.outputs.review.clip_audio import CONTEXT_SECONDS, AudioKind, ClipPlayer
from audiotok.outputs.review.clip_index import PAGE_CLIPS, ClipIndex, ClipQuery
from audiotok.outputs.review.word_differences import mark_differences
from audiotok.steps.publish.score_limits import scores_and_limits
from audiotok.store.history import rollback_warning
from audiotok.store.versions import Store

_COPIED_FIELDS = (
    "position",
    "id",
    "source",
    "split",
    "seconds",
    "start_s",
    "end_s",
    "captions",
    "transcript",
    "action",
)


@dataclass(frozen=True)
class ReviewConfig:
    """The review page's part of a recipe."""

    store: str
    edits_uri: str | None
    read_filters: Callable[[], Mapping[str, Any]]  # gives the recipe's `filters` as they are now, as plain data
    publish_commands: Sequence[str]


class VersionReplaced(AudiotokError):
    """A newer version was published since the page listed its clips."""


class ReviewSession:
    """The state that all tabs of the page share. It follows the store's current version and the edits file."""

    def __init__(self, config: ReviewConfig, scratch: str) -> None:
        """Load the current version. Raise AudiotokError if there is none, or if the edits file is malformed."""
        self._config = config
        self._scratch = scratch
        self._store = Store(config.store)
        self._lock = threading.Lock()
        self._edits_stat: object = None
        self._edits = Edits("")
        self._load_version()
        self._index_with_edits()

    def _load_version(self) -> None:
        version = self._store.version()
        if not version.manifest["clips"]:
            raise AudiotokError(f"Version {version.number} has no clips to review. Its report plays some of its pairs.")
        scores = scores_and_limits(version.columns, self._config.read_filters())
        self._index = ClipIndex(version, scores, tempfile.mkdtemp(dir=self._scratch))
        self._player = ClipPlayer(version)

    def _index_with_edits(self) -> ClipIndex:
        """Return the index, after reading the edits file again if anyone has changed it."""
        with self._lock:
            uri = self._config.edits_uri
            stat = files.stat(uri) if uri and files.path_type(uri) else "missing"
            if uri and stat != self._edits_stat:
                self._edits = read_edits(uri) if stat != "missing" else Edits(uri)
                self._edits_stat = stat
            self._index.show_edits(self._edits.by_id)
            return self._index

    def overview(self) -> dict[str, Any]:
        """Move to the store's newest version, and describe it, its scores and the edits."""
        with self._lock:
            if self._store.version().number != self._index.version.number:
                self._load_version()
            self._index.scores = scores_and_limits(self._index.version.columns, self._config.read_filters())
        index = self._index_with_edits()
        version = index.version
        notices = [self._why_read_only(), rollback_warning(version), *self._edits.warnings]
        if not index.has_rejected_audio:
            notices.append("An earlier release made this version, so its rejected clips play only in the next one.")
        return {
            "dataset": dataset_name(version.store),
            "version": version.number,
            "scores": [
                {"name": score.name, "title": score.title, "min": score.min, "max": score.max, "bound": score.bound}
                for score in index.scores
            ],
            "values": index.common_values(),
            "pending": index.count_pending(),
            "edits_file": self._config.edits_uri,
            "is_editable": not self._why_read_only(),
            "publish_commands": self._config.publish_commands,
            "notices": [notice for notice in notices if notice],
            "page_clips": PAGE_CLIPS,
            "context_seconds": CONTEXT_SECONDS,
        }

    def _why_read_only(self) -> str | None:
        uri = self._config.edits_uri
        if not uri:
            return "To edit clips, add `edits: edits.csv` to the recipe, and start this page again."
        if not is_delimited(uri):
            return f"This page cannot change {uri}. Save it as CSV, and name that in `edits`."
        return None

    def search(self, query: ClipQuery) -> dict[str, Any]:
        index = self._index_with_edits()
        found = index.search(query)
        clips = [_describe_clip(index, clip) for clip in found["clips"]]
        return found | {"clips": clips, "version": index.version.number, "pending": index.count_pending()}

    def clips_at(self, version: int, positions: Sequence[int]) -> dict[str, Any]:
        """Describe some clips of a version again, as they are after the latest edits."""
        index = self._index_with_edits()
        clips = index.clips_at(positions) if index.version.number == version else []
        return {"clips": [_describe_clip(index, clip) for clip in clips], "pending": index.count_pending()}

    def histogram(self, score: str) -> dict[str, Any] | None:
        return self._index_with_edits().histogram(score)

    def wav(self, version: int, position: int, kind: AudioKind) -> bytes:
        with self._lock:
            index, player = self._index, self._player
        if version != index.version.number:
            raise VersionReplaced(f"Version {index.version.number} has replaced version {version}.")
        clips = index.clips_at([position])
        if not clips:
            raise AudiotokError(f"Version {version} has no clip {position}.")
        return player.wav(clips[0], kind)

    def save(self, changes: Sequence[CellChange]) -> None:
        if problem := self._why_read_only():
            raise AudiotokError(problem)
        assert self._config.edits_uri
        save_changes(self._config.edits_uri, changes)
        with self._lock:
            self._edits_stat = None  # A quick second save may leave the file's size and time as they were.

    def rename_speaker(self, old_name: str, new_name: str) -> list[CellChange]:
        """Give every clip of one speaker another name. Return the changes, so that they can be undone."""
        clips = self._index_with_edits().clips_of_speaker(old_name)
        changes = [CellChange(clip_id, "speaker", own_speaker, new_name) for clip_id, own_speaker in clips]
        self.save(changes)
        return changes


def _describe_clip(index: ClipIndex, clip: dict[str, Any]) -> dict[str, Any]:
    """Return what the page shows of a clip, which leaves out the location of its audio."""
    captions = [clip["own_text"]] if clip["own_text"] else clip["captions"]
    model_labelled = index.version.column("model_labelled")
    is_model_labelled = bool(model_labelled and clip[model_labelled.in_records] and not clip["own_text"])
    if is_model_labelled and not captions and clip["transcript"]:  # It was rejected before it got its caption.
        captions = [clip["transcript"]]
    has_both_texts = captions and clip["transcript"] is not None
    return {name: clip[name] for name in _COPIED_FIELDS} | {
        "captions": captions,
        "speaker": clip["current_speaker"],
        "edit": Edit(clip["own_action"], clip["own_text"], clip["own_speaker"])._asdict(),
        "is_pending": clip["is_pending"],
        "reason": clip["reject_reason"],
        "detail": clip["reject_detail"],
        "scores": [value if value is not None and math.isfinite(value) else None for value in clip["scores"]],
        "is_model_labelled": is_model_labelled,
        "differences": mark_differences(captions[0], clip["transcript"]) if has_both_texts else None,
        "has_audio": bool(clip["audio"]),
        "has_tokens": bool(clip["tokens_at"]),
    }
