"""Write a version's clips from their recordings, once those prove to be what the version was made from."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from audiotok.steps.probe.probe_records import possible_content_keys

REVISION = 1
MAX_WAV_BYTES = (1 << 32) - 1024
_PARTS = pa.schema(
    {"digest": pa.string(), "start_s": pa.float64(), "end_s": pa.float64(), "channel": pa.int64()}
    | {"ready_made": pa.bool_(), "archive_key": pa.string()}
)


class ClipAudio(NamedTuple):
    id: str
    audio: str
    cell: str | None
    start_s: float | None
    end_s: float | None
    content: str
    gain_db: float | None
    rate_hz: int
    format: str

    @property
    def signature(self) -> str:
        """Of all that its bytes depend on."""
        return digest_of(REVISION, self.content, self.gain_db, self.rate_hz, self.format)

    @property
    def place(self) -> tuple[Any, ...]:
        """An order in which each recording, and each archive, is read once."""
        return (
            self.audio,
            member_offset(self.cell) if self.cell and re.match(r"(tar|zip):", self.cell) else 0,
            self.cell or "",
        )


def clip_file_stem(id: str) -> str:
    """A name that every file system and trainer takes, with no dot. Its digest keeps it apart from any other clip's."""
    name = re.sub(r"\.[A-Za-z][A-Za-z0-9]{1,3}(?=$|[@#])", "", id.rpartition("/")[2])
    return f"{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:60].strip('_-') or 'clip'}-{digest_of(id)[:12]}"


def _gone(sound: ClipAudio, why: str) -> AudiotokError:
    return AudiotokError(
        f"The audio export cannot write {sound.id}: {sound.audio} {why} since the version was made. "
        "Put it back, or run the recipe and export the new version."
    )


def _references(sounds: Sequence[ClipAudio]) -> list[AudioRef]:
    """A version names a clip's channel only in its id, and its file's digest only in its content."""
    stamps, digests = {}, {}
    for sound in (it for it in sounds if it.audio not in stamps):
        if files.path_type(sound.audio) != "file":
            raise _gone(sound, "has gone")
        stamps[sound.audio] = files.stat(sound.audio)
    references = [AudioRef(it.audio, stamps[it.audio], it.cell, it.start_s, it.end_s) for it in sounds]
    opener = AudioOpener(references)
    for sound, reference in zip(sounds, references, strict=True):
        if reference.recording not in digests:
            try:
                with opener.file(reference) as file:
                    digests[reference.recording] = digest_stream(file)
            except (BadInput, IndexError, KeyError, pa.ArrowInvalid):
                raise _gone(sound, "has changed") from None
    named = [int(found[-1]) if (found := re.findall(r"#channel-(\d{1,3})", it.id)) else None for it in sounds]
    tried = [replace(it, channel=channel) for it, own in zip(references, named, strict=True) for channel in (None, own)]
    rows = ((digests[it.recording], it.start_s, it.end_s, it.channel, False, None) for it in tried)
    contents = possible_content_keys(pa.table(list(zip(*rows, strict=True)), _PARTS))
    for at, sound in enumerate(sounds):
        if not (fitting := [tried[nth] for nth in (2 * at, 2 * at + 1) if sound.content in contents[nth]]):
            raise _gone(sound, "has changed")
        references[at] = fitting[0]
    return references


def write_clip_files(wanted: Sequence[tuple[ClipAudio, Path]]) -> None:
    wanted = sorted(wanted, key=lambda it: it[0].place)
    opener = AudioOpener(references := _references([sound for sound, _ in wanted]))
    for (sound, path), reference in zip(wanted, references, strict=True):
        blocks = map(
            partial(apply_gain, gain_db=sound.gain_db), resample_to_mono(opener.blocks(reference), sound.rate_hz)
        )
        with path.open("wb") as file:
            write_pcm16(file, blocks, sound.rate_hz, sound.format)
        if sound.format == "wav" and path.stat().st_size > MAX_WAV_BYTES:
            raise AudiotokError(f"{sound.id} is over the 4 GiB that a WAV file holds. Set `audio_format: flac`.")
