"""Write a version's clips as audio files, by decoding them again from their original recordings.

A recording is an audio file, a member of an archive, or audio in a table's cell. A clip is all or part of a recording.
A version stores no audio, but only each clip's content key: a hash of the recording's bytes, the clip's start and end,
and its channel. That key is checked first, so that a recording that has changed is never exported.

A version is one immutable snapshot of a dataset. A reference (`AudioRef`) tells the decoder which file, time span and
channel to read. A digest is a hash of a recording's bytes.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from audiotok.audio.blocks import resample_to_mono
from audiotok.audio.lufs import apply_gain
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.audio.write_audio import write_pcm16
from audiotok.errors import AudiotokError, BadInput
from audiotok.io import files
from audiotok.io.archives import member_offset
from audiotok.io.digests import digest_of, digest_stream
from audiotok.store.content_keys import possible_content_keys
from audiotok.store.versions import Version

REVISION = 1  # Raise this when the same clip would be written with different bytes.
CLIPS_PER_JOB = 64  # A job is a list of clips that one thread writes.
MAX_WAV_BYTES = (1 << 32) - 1024  # A WAV header stores sizes in 32 bits.

_CONTENT_KEY_INPUTS = pa.schema(
    {
        "digest": pa.string(),
        "start_s": pa.float64(),
        "end_s": pa.float64(),
        "channel": pa.int64(),
        "ready_made": pa.bool_(),
        "archive_key": pa.string(),
    }
)
# In a clip's id, the file's suffix comes at the end, or before a time span ("@...") or a channel ("#...").
_FILE_SUFFIX_IN_ID = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}(?=$|[@#])")
_CHANNEL_IN_ID = re.compile(r"#channel-(\d{1,3})")


class ClipAudio(NamedTuple):
    """A description of one audio file to write: where the clip comes from, and how to encode it."""

    id: str
    audio: str  # the URI of the file that holds the recording
    cell: str | None  # the recording's location in that file, if the file is a table or an archive
    start_s: float | None
    end_s: float | None
    content: str  # the clip's content key
    gain_db: float | None
    rate_hz: int
    format: str  # "wav" or "flac"

    @property
    def signature(self) -> str:
        """Return a hash of everything that the written file's bytes depend on."""
        return digest_of(REVISION, self.content, self.gain_db, self.rate_hz, self.format)

    @property
    def place(self) -> tuple[str, int, str]:
        """Return the sort key (file's URI, offset in the archive or 0, cell).

        Writing clips in this order reads each recording and each archive only once.
        """
        cell = self.cell or ""
        is_in_archive = cell.startswith(("tar:", "zip:"))
        offset = member_offset(cell) if is_in_archive else 0
        return self.audio, offset, cell


def describe_clip_audio(version: Version, clip: dict[str, Any], rate_hz: int, format: str) -> ClipAudio:
    """Return where a clip's audio is, and how to write it. The gain is that of the recipe's `loudness`, if any."""
    gain_column = version.gain  # None unless the recipe normalizes loudness
    return ClipAudio(
        id=clip["id"],
        audio=clip["audio"],
        cell=clip["cell"],
        start_s=clip["start_s"],
        end_s=clip["end_s"],
        content=clip["content"],
        gain_db=clip[gain_column.name] if gain_column else None,
        rate_hz=rate_hz,
        format=format,
    )


def clip_file_stem(clip_id: str) -> str:
    """Return a file name for a clip, without a suffix, that every file system and trainer accepts.

    It has no dots. It starts with the recording's name, and ends with a hash of the id, which makes it unique. For
    example, "pets/dog bark.wav" gives "dog_bark-" and 12 characters of the hash.
    """
    file_name = clip_id.rpartition("/")[2]
    without_suffix = _FILE_SUFFIX_IN_ID.sub("", file_name)
    readable_part = re.sub(r"[^A-Za-z0-9-]+", "_", without_suffix)[:60].strip("_-")
    return f"{readable_part or 'clip'}-{digest_of(clip_id)[:12]}"


def split_into_jobs(clips_and_paths: list[tuple[ClipAudio, Path]]) -> Iterator[list[tuple[ClipAudio, Path]]]:
    """Split clips into jobs of about CLIPS_PER_JOB. Clips from one input file stay together, so it is read once."""
    job: list[tuple[ClipAudio, Path]] = []
    previous_uri = None  # `clip.audio` is the URI of the clip's input file.
    for clip, path in sorted(clips_and_paths, key=lambda clip_and_path: clip_and_path[0].audio):
        if len(job) >= CLIPS_PER_JOB and clip.audio != previous_uri:
            yield job
            job = []
        job.append((clip, path))
        previous_uri = clip.audio
    if job:
        yield job


def write_clip_files(clips_and_paths: Sequence[tuple[ClipAudio, Path]]) -> None:
    """Decode each clip and write it to its path as mono 16-bit audio. Raise if a recording is gone or has changed."""
    clips_and_paths = sorted(clips_and_paths, key=lambda clip_and_path: clip_and_path[0].place)
    references = _verified_references([clip for clip, _ in clips_and_paths])
    opener = AudioOpener(references)
    for (clip, path), reference in zip(clips_and_paths, references, strict=True):
        mono_blocks = resample_to_mono(opener.blocks(reference), clip.rate_hz)
        blocks = (apply_gain(block, clip.gain_db) for block in mono_blocks)
        with path.open("wb") as file:
            write_pcm16(file, blocks, clip.rate_hz, clip.format)
        if clip.format == "wav" and path.stat().st_size > MAX_WAV_BYTES:
            raise AudiotokError(f"{clip.id} is over the 4 GiB that a WAV file holds. Set `audio_format: flac`.")


def _verified_references(clips: Sequence[ClipAudio]) -> list[AudioRef]:
    """Return a reference by which to decode each clip. Raise if its recording no longer gives its content key.

    A version records a clip's channel only in its id, where "#channel-1" could also be part of a file's name. So each
    clip has two candidates, the mix of all channels and the channel in its id, and the content key decides.
    """
    references = _references_to_mixed_audio(clips)
    digest_by_recording = _digest_recordings(clips, references)

    candidates = []  # two for each clip: the mix at an even index, and the single channel right after it
    for clip, reference in zip(clips, references, strict=True):
        candidates.append(reference)
        candidates.append(replace(reference, channel=_channel_in_id(clip.id)))
    content_keys_by_candidate = _content_keys_of(candidates, digest_by_recording)

    verified = []
    for clip_index, clip in enumerate(clips):
        mixed_index = 2 * clip_index
        channel_index = mixed_index + 1
        if clip.content in content_keys_by_candidate[mixed_index]:
            verified.append(candidates[mixed_index])
        elif clip.content in content_keys_by_candidate[channel_index]:
            verified.append(candidates[channel_index])
        else:
            raise _recording_error(clip, "has changed")
    return verified


def _references_to_mixed_audio(clips: Sequence[ClipAudio]) -> list[AudioRef]:
    """Return a reference to each clip with all channels mixed. Raise if a clip's file no longer exists."""
    stat_by_uri = {}
    for clip in clips:
        if clip.audio in stat_by_uri:
            continue
        if files.path_type(clip.audio) != "file":
            raise _recording_error(clip, "has gone")
        stat_by_uri[clip.audio] = files.stat(clip.audio)
    return [AudioRef(clip.audio, stat_by_uri[clip.audio], clip.cell, clip.start_s, clip.end_s) for clip in clips]


def _digest_recordings(clips: Sequence[ClipAudio], references: Sequence[AudioRef]) -> dict[AudioRef, str]:
    """Map each recording to the hash of its current bytes, reading it only once. Raise if it cannot be read.

    `reference.recording` refers to the whole recording, so all clips of one recording share that key.
    """
    digest_by_recording = {}
    opener = AudioOpener(references)
    for clip, reference in zip(clips, references, strict=True):
        if reference.recording in digest_by_recording:
            continue
        try:
            with opener.file(reference) as file:
                digest_by_recording[reference.recording] = digest_stream(file)
        except (BadInput, IndexError, KeyError, pa.ArrowInvalid):  # The table or archive no longer has the recording.
            raise _recording_error(clip, "has changed") from None
    return digest_by_recording


def _content_keys_of(references: Sequence[AudioRef], digest_by_recording: dict[AudioRef, str]) -> list[tuple[str, str]]:
    """Return the two content keys that each reference may have.

    The first is its key if the file is intact. The second is its key if the file is damaged and the decoder repairs it.
    """
    columns = {
        "digest": [digest_by_recording[reference.recording] for reference in references],
        "start_s": [reference.start_s for reference in references],
        "end_s": [reference.end_s for reference in references],
        "channel": [reference.channel for reference in references],
        # These two are set only for files of ready-made tokens, and never for audio.
        "ready_made": [False] * len(references),
        "archive_key": [None] * len(references),
    }
    return possible_content_keys(pa.table(columns, _CONTENT_KEY_INPUTS))


def _channel_in_id(clip_id: str) -> int | None:
    """Return the number in the last "#channel-N" of a clip's id, or None if the id has none."""
    channels = _CHANNEL_IN_ID.findall(clip_id)
    return int(channels[-1]) if channels else None


def _recording_error(clip: ClipAudio, what_happened: str) -> AudiotokError:
    return AudiotokError(
        f"The export cannot write the audio of {clip.id}: {clip.audio} {what_happened} since the version was made. "
        "Put it back, or run the recipe and export the new version."
    )
