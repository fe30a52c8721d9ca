"""Take the paths of the user's machine or bucket out of an export that is meant to be shared.

Such a path can reach an export in three ways. A clip's id holds the audio's path as the user's table wrote it. Another
column of that table may hold paths too. And layout.json names the folder of a model that is not from the Hub.
"""

import json
import re
from collections import Counter
from typing import Any

from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.write_clips import clip_file_stem

# An absolute path starts with one of these: /, ~/, a drive, a network share, file:// or s3://.
_ROOT = r"(~?/|[A-Za-z]:[\\/]|\\\\|(file|s3)://)"
_STARTS_WITH_ROOT = re.compile(_ROOT)
# In a user's cell, only the path of a file counts. Phonemes such as /kæt/, or a name such as /r/audio, are text.
_PATH_OF_FILE = re.compile(_ROOT + r"[^\n]*\.[A-Za-z][A-Za-z0-9]{0,6}")


class LocalPathRemover:
    """A remover of absolute paths from an export's clips, which counts the values that it changes."""

    def __init__(self) -> None:
        self._counts_by_column: Counter[str] = Counter()

    def without_paths(self, clip: Clip) -> Clip:
        """Return a copy of a clip in which each absolute path is reduced to the file's name.

        An id also gets a hash of its old value, so that it stays unique.
        """
        extras = {name: self._shorten(name, value) for name, value in json.loads(clip["extras"]).items()}
        clip = clip | {"extras": json.dumps(extras), "speaker": self._shorten("speaker", clip["speaker"])}

        source, _, audio_name = clip["id"].partition("/")
        # If a source has tables in several folders, the table's folder may come before the path, which gives "//".
        if _STARTS_WITH_ROOT.match(audio_name) or "//" in audio_name:
            with_slashes = clip["id"].replace("\\", "\\/")  # `clip_file_stem` keeps what follows the last slash.
            clip["id"] = f"{source}/{clip_file_stem(with_slashes)}"
            self._counts_by_column["id"] += 1
        return clip

    def _shorten(self, column: str, value: Any) -> Any:
        shortened = _shorten_paths(value)
        if json.dumps(shortened) != json.dumps(value):  # NaN is not equal to itself, but its JSON is.
            self._counts_by_column[column] += 1
        return shortened

    def warning(self) -> str | None:
        """Return a warning that counts the changed values, or None if there are none."""
        if not self._counts_by_column:
            return None
        counts = ", ".join(f"{count:,} in {column}" for column, count in sorted(self._counts_by_column.items()))
        return f"absolute paths were reduced to file names: {counts}."


def without_model_folder(stage: dict[str, Any]) -> dict[str, Any]:
    """Return a stage's description in which a local model is named by the last part of its path."""
    model = stage.get("model")
    if isinstance(model, str) and _STARTS_WITH_ROOT.match(model):
        stage = stage | {"model": _last_part(model)}
    return {key: _shorten_paths(value) for key, value in stage.items()}


def _shorten_paths(value: Any) -> Any:
    """Return a JSON value with the file's name in place of each absolute path of a file, at any depth."""
    if isinstance(value, dict):
        return {key: _shorten_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shorten_paths(item) for item in value]
    if isinstance(value, str) and _PATH_OF_FILE.fullmatch(value):
        return _last_part(value)
    return value


def _last_part(path: str) -> str:
    return re.split(r"[\\/]", path.rstrip("/"))[-1]
