"""The metadata files of the audio export, in the layouts that have one audio file for each clip.

A layout is the arrangement of files that a trainer expects. Each class here names the files of one layout, and formats
the lines that list a clip. A clip's source is the table or folder that it came from.

A version is one immutable snapshot of a dataset. A clip is a row of its `clips` table, as a dict with keys such as
`id`, `split`, `captions`, `speaker`, `source` and `seconds`. A voice is a speaker, or all clips of one source that have
no speaker. A voice's reference clip is the sample from which Qwen3-TTS learns how the voice sounds.
"""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple

import pyarrow as pa

from audiotok.io.digests import digest_of
from audiotok.io.json_text import to_json
from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.metadata_columns import MetadataColumns
from audiotok.outputs.exports.audio.write_clips import clip_file_stem
from audiotok.outputs.exports.output_folder import safe_file_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

REFERENCE_SECONDS = (3, 15)  # the preferred shortest and longest length of a reference clip for Qwen3

# A voice is (speaker,), or (None, source) for all clips of one source that have no speaker.
Voice = tuple[str | None, ...]

_BROKEN_BAR = "\u00a6"


class LayoutMetadata(ABC):
    """The base class that names a layout's files and formats its metadata. `format` is the audio files' suffix."""

    name: str  # the metadata file's name, with {} in place of the split
    audio_subfolder = ""  # inside the split's folder

    def __init__(self, format: str) -> None:
        self._format = format
        self._warning_counts: Counter[str] = Counter()  # how many clips each warning applies to

    def warnings(self) -> list[str]:
        """Return a sentence for each warning that applies to any clip so far, such as "12 clips with no speaker..."."""
        return [f"{count:,} {warning}" for warning, count in self._warning_counts.items() if count]

    def _count_warning(self, warning: str, applies: bool) -> None:
        """Add one clip to a warning's count if `applies` is True.

        Otherwise 0 is added, which still gives the warning its place in the order in which warnings are reported.
        """
        self._warning_counts[warning] += 1 if applies else 0

    def file_of_split(self, split: str) -> str:
        """Return the name of a split's metadata file."""
        return self.name.format(safe_file_name(split))

    def file_of_clip(self, clip: Clip) -> str:
        """Return the name of the metadata file that lists the clip."""
        return self.file_of_split(clip["split"])

    def path(self, clip: Clip) -> str:
        """Return the path of the clip's audio file, relative to the export's folder."""
        return f"{safe_file_name(clip['split'])}/{self.audio_subfolder}{clip_file_stem(clip['id'])}.{self._format}"

    @abstractmethod
    def lines(self, clip: Clip) -> list[str]:
        """Return the clip's lines in its metadata file. A clip with no lines is left out of the export."""


class FolderMetadata(LayoutMetadata):
    """The `folder` layout, which is the AudioFolder format of Hugging Face `datasets`."""

    name = "{}/metadata.jsonl"

    def __init__(self, format: str, version: Version) -> None:
        super().__init__(format)
        self._columns = MetadataColumns(version)  # speaker, seconds, the user's extra columns, and scores
        self._has_text = any(clip["captions"] for clip in version.rows("clips", ["captions"]))

    @property
    def schema(self) -> pa.Schema:
        """Return the keys of a metadata line, with their types: file_name, id, text and the other columns.

        `text` is left out if no clip has a caption.
        """
        string_columns = ["file_name", "id", "text"] if self._has_text else ["file_name", "id"]
        return pa.schema(dict.fromkeys(string_columns, pa.string()) | self._columns.types(per_caption=True))

    def lines(self, clip: Clip) -> list[str]:
        """Return a line of JSON for each caption. A clip with no caption gets one line too."""
        file_name = self.path(clip).rpartition("/")[2]  # the part after the last slash
        lines = []
        for caption_index, caption in enumerate(clip["captions"] or [""]):
            row = {"file_name": file_name, "id": clip["id"]}
            if self._has_text:
                row["text"] = caption
            row |= self._columns.of(clip, caption_index)
            lines.append(to_json(row))
        return lines


class LjspeechMetadata(LayoutMetadata):
    """The `ljspeech` layout, whose lines are `id|text|text` with no quoting."""

    name = "{}/metadata.csv"
    audio_subfolder = "wavs/"

    def lines(self, clip: Clip) -> list[str]:
        """Return a line for each caption. Line breaks and | are replaced, because the format cannot escape them."""
        texts = [_on_one_line(caption).replace("|", _BROKEN_BAR) for caption in clip["captions"]]
        self._count_warning(
            f"clips whose text had a line break or a |, which became a space or a {_BROKEN_BAR}.",
            applies=texts != clip["captions"],
        )
        self._count_warning(
            "clips whose text opens with a quote, which a CSV reader misreads. For Piper, set `layout: piper`.",
            applies=any(text.startswith('"') for text in texts),
        )
        return [f"{clip_file_stem(clip['id'])}|{text}|{text}" for text in texts]


class PiperMetadata(LayoutMetadata):
    """The `piper` layout, whose lines are `id|text`, or `id|speaker|text` for several speakers, with CSV quoting."""

    name = "{}/metadata.csv"
    audio_subfolder = "wavs/"

    def __init__(self, format: str, version: Version) -> None:
        super().__init__(format)
        speakers = {clip["speaker"] for clip in version.rows("clips", ["speaker", "captions"]) if clip["captions"]}
        self._has_several_speakers = len(speakers) > 1

    def lines(self, clip: Clip) -> list[str]:
        """Return a line for each caption."""
        texts = [_on_one_line(caption) for caption in clip["captions"]]
        self._count_warning(
            "clips whose text had a line break, which became a space.", applies=texts != clip["captions"]
        )
        leading_cells = [clip_file_stem(clip["id"])]
        if self._has_several_speakers and texts:
            self._count_warning(
                "clips with no speaker, which have their source's name for one.", applies=not clip["speaker"]
            )
            leading_cells.append(_on_one_line(clip["speaker"] or clip["source"]))
        return [_to_csv_line([*leading_cells, text]) for text in texts]


class _ReferenceRank(NamedTuple):
    """A sort key for choosing a voice's reference clip. The clip with the smallest key is chosen."""

    has_no_caption: bool
    is_outside_train: bool
    seconds_outside_range: float  # how far the clip's length is from REFERENCE_SECONDS
    id_hash: str  # This breaks ties in the same way in every export.
    path: str


class Qwen3Metadata(LayoutMetadata):
    """The `qwen3` layout, for fine-tuning Qwen3-TTS.

    Each line has a clip's codec tokens and a `ref_audio`, which is the same reference clip for all lines of one voice.
    Qwen's trainer takes one speaker in a run, so if there are several, each gets its own metadata files.
    `codec` names the stage whose tokens to write, and `root` is a prefix for the audio paths.
    """

    name = "{}.jsonl"

    def __init__(self, format: str, version: Version, codec: str, root: str | None) -> None:
        """Read all clips once, to choose each voice's reference clip and to find the voices that have captions."""
        super().__init__(format)
        self._codec = codec
        self._array_reader = ArrayReader(version)
        self._path_prefix = f"{root.rstrip('/')}/" if root else ""

        self._reference_by_voice: dict[Voice, _ReferenceRank] = {}
        self._captioned_voices: set[Voice] = set()
        for clip in version.rows("clips", ["id", "source", "speaker", "split", "seconds", "captions"]):
            voice = _voice_of(clip)
            rank = self._rank_as_reference(clip)
            if voice not in self._reference_by_voice or rank < self._reference_by_voice[voice]:
                self._reference_by_voice[voice] = rank
            if clip["captions"]:
                self._captioned_voices.add(voice)

    def _rank_as_reference(self, clip: Clip) -> _ReferenceRank:
        """Return the sort key that says how good the clip is as its voice's reference clip. Smaller is better."""
        min_seconds, max_seconds = REFERENCE_SECONDS
        return _ReferenceRank(
            has_no_caption=not clip["captions"],
            is_outside_train=clip["split"] != "train",
            seconds_outside_range=max(min_seconds - clip["seconds"], clip["seconds"] - max_seconds, 0),
            id_hash=digest_of(clip["id"]),
            path=self.path(clip),
        )

    def warnings(self) -> list[str]:
        """Return the warnings about clips, and one more if there are several voices and so several metadata files."""
        warnings = super().warnings()
        voice_count = len(self._captioned_voices)
        if voice_count > 1:
            warnings.append(
                f"{voice_count:,} speakers, each in SPLIT.SPEAKER.jsonl, since Qwen's trainer takes one a run."
            )
        return warnings

    def file_of_clip(self, clip: Clip) -> str:
        """Return the name of the clip's metadata file: SPLIT.jsonl for one voice, and otherwise SPLIT.SPEAKER.jsonl.

        A clip with no speaker uses its source's name. `clip_file_stem` turns any text into a safe and unique file name.
        """
        if len(self._captioned_voices) == 1:
            return super().file_of_clip(clip)
        speaker = clip["speaker"]
        if not speaker:
            speaker = clip_file_stem(f"source/{clip['source']}")
        elif not re.fullmatch(r"[a-z0-9_]{1,60}", speaker):  # Capitals are unsafe on file systems that ignore case.
            speaker = clip_file_stem(speaker)
        return f"{safe_file_name(clip['split'])}.{speaker}.jsonl"

    def lines(self, clip: Clip) -> list[str]:
        """Return a line of JSON for each caption. It is ASCII, because the trainer reads with its default encoding."""
        self._count_warning(
            "clips with no speaker, whose ref_audio is one clip of their source.",
            applies=bool(clip["captions"]) and not clip["speaker"],
        )
        audio_path = self._path_prefix + self.path(clip)
        reference_path = self._path_prefix + self._reference_by_voice[_voice_of(clip)].path
        token_location = clip[f"{self._codec}_at"]  # The clip's row holds only where its tokens are stored.
        codes = self._array_reader.at(self._codec, token_location, "tokens").tolist()  # [frames, codebooks]
        return [
            json.dumps({"audio": audio_path, "text": caption, "ref_audio": reference_path, "audio_codes": codes})
            for caption in clip["captions"]
        ]


def _voice_of(clip: Clip) -> Voice:
    """Return the key of the clip's voice: (speaker,), or (None, source) if the clip has no speaker."""
    return (clip["speaker"],) if clip["speaker"] else (None, clip["source"])


def _on_one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _to_csv_line(cells: list[str]) -> str:
    """Join cells with |, quoting them as CSV does where necessary."""
    line = io.StringIO()
    csv.writer(line, delimiter="|", lineterminator="").writerow(cells)
    return line.getvalue()
