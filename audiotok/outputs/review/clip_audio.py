"""Make the audio that the review page plays: a clip, the clip with what surrounds it, or the clip from its tokens."""

import io
import re
import threading
from functools import cached_property
from typing import Any, Literal

from audiotok.audio.chunking import Samples
from audiotok.audio.lufs import apply_gain
from audiotok.audio.references import AudioRef
from audiotok.audio.seeking import read_for_listening
from audiotok.audio.write_audio import write_pcm16
from audiotok.errors import AudiotokError, BadInput
from audiotok.io import files
from audiotok.models.codecs import load_recorded_codec
from audiotok.models.codecs.base import Codec
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

CONTEXT_SECONDS = 3
MAX_SECONDS = 1800  # A browser holds all of what it plays in memory.
_CHANNEL_IN_ID = re.compile(r"#channel-(\d{1,3})(@[\d.e+-]+)*$")

AudioKind = Literal["clip", "context", "tokens"]


class ClipPlayer:
    """A maker of WAV files for the clips of one version. A clip is a row of `ClipIndex`."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._codec_lock = threading.Lock()

    def wav(self, clip: dict[str, Any], kind: AudioKind) -> bytes:
        """Return the audio with the recipe's loudness gain. Raise AudiotokError, with the reason, if there is none."""
        samples, rate_hz = self._from_tokens(clip) if kind == "tokens" else self._original(clip, kind == "context")
        if not len(samples):
            raise AudiotokError("This clip lies past the end of its recording.")
        file = io.BytesIO()
        write_pcm16(file, [samples], rate_hz, "wav")
        return file.getvalue()

    def _original(self, clip: dict[str, Any], with_context: bool) -> tuple[Samples, int]:
        if not clip["audio"]:
            raise AudiotokError("This row has no audio.")
        margin = CONTEXT_SECONDS if with_context else 0
        start_s = clip["start_s"] or 0
        end_s = min(clip["end_s"] or float("inf"), start_s + MAX_SECONDS)
        channel_match = _CHANNEL_IN_ID.search(clip["id"])  # A version records a clip's channel only in its id.
        channel = int(channel_match[1]) if channel_match else None
        try:
            stat = files.stat(clip["audio"])
            recording = AudioRef(clip["audio"], stat, clip["cell"], channel=channel)
            samples, rate_hz = read_for_listening(recording, max(start_s - margin, 0), end_s + margin)
        except BadInput as error:
            raise AudiotokError(f"{clip['audio']} cannot be played: {error.detail}.") from error
        except (OSError, IndexError) as error:
            raise AudiotokError(f"{clip['audio']} is gone or cannot be read.") from error
        gain = self._version.gain
        return apply_gain(samples, clip[gain.in_records] if gain else None), rate_hz

    @cached_property
    def _codec(self) -> Codec:
        column = self._version.column("tokens")
        assert column
        return load_recorded_codec(self._version.stages[column.stage])

    def _from_tokens(self, clip: dict[str, Any]) -> tuple[Samples, int]:
        column = self._version.column("tokens")
        if not column or not clip["tokens_at"]:
            raise AudiotokError("This clip has no tokens.")
        tokens = ArrayReader(self._version).at(column.stage, clip["tokens_at"], "tokens")
        max_frames = round(MAX_SECONDS * self._version.stages[column.stage]["frame_rate_hz"])
        with self._codec_lock:
            return self._codec.decode(tokens[:max_frames]), self._codec.geometry.sample_rate_hz
