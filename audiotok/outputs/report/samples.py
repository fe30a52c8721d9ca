"""Prepare the audio and spectrograms of the report's sample clips, and measure how the codec's codebooks are used.

A recording is the original audio that a clip was taken from. Some preference pairs have none, because the user gave
ready-made tokens in place of audio. A clip's `content` is a hash that identifies its audio.

A version is one immutable snapshot of a dataset, and its manifest is the JSON file that describes it. The store is the
folder that keeps a dataset's versions and arrays. A stage is a computation that runs on every clip, such as a codec. A
location says where one array is in the store, and a clip has one under `STAGE_at` for each stage.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.blocks import AudioBlock, resample_to_mono
from audiotok.audio.chunking import Samples
from audiotok.audio.lufs import apply_gain
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.audio.seeking import read_for_listening
from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_stream
from audiotok.models.codecs import load_recorded_codec
from audiotok.models.codecs.base import Codec
from audiotok.outputs.report.data_urls import RATE_HZ, mel_data_url, mp3_data_url
from audiotok.outputs.report.media_cache import MediaCache
from audiotok.stages.mel import MelSettings, MelStage
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

SAMPLE_SECONDS = 10  # The report plays at most this much of each clip.
MAX_FRAMES_PER_CLIP = 2000  # Codebook usage is counted over at most this many frames of each clip.

# These settings make the spectrogram of a clip that has none in the store.
_HOP_LENGTH = 512
_FALLBACK_MEL_SETTINGS = MelSettings(
    sample_rate=RATE_HZ, x_res=SAMPLE_SECONDS * RATE_HZ // _HOP_LENGTH, y_res=128, n_fft=1024, hop_length=_HOP_LENGTH
)
_READ_ERRORS = (AudiotokError, FileNotFoundError, IndexError, NotADirectoryError, PermissionError)


class ReportSampler:
    """The reader of the audio, spectrograms and tokens that the report shows.

    `recordings` maps each sample clip's `content` to the location and the hash of its recording. `earlier_page`
    is a report whose audio and spectrograms can be reused.
    """

    def __init__(self, version: Version, recordings: dict[str, dict[str, Any]], earlier_page: bytes = b"") -> None:
        self.media = MediaCache(earlier_page)
        self._current_digests: dict[AudioRef, str] = {}  # by recording
        self._version = version
        self._recordings = recordings
        self._array_reader = ArrayReader(version)
        self._tokens_column = version.column("tokens")
        self._mel_column = version.column("mel")
        self._gain_column = version.gain
        self.decoder_error: str | None = None  # why the codec could not decode, once it has failed

    def codebook_usage(self, token_locations: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Return statistics of each codebook over the tokens at these locations, or None if there are no locations.

        The result has the numbers of `clips` and `frames` that were counted, and under `books` the
        `_codebook_statistics` of each codebook.
        """
        if not token_locations:
            return None
        manifest = self._version.manifest
        if manifest["clips"] and self._tokens_column:
            stage = self._tokens_column.stage
        else:  # The tokens are those of preference pairs.
            stage = manifest["pairing"]["tokens"]

        tokens_by_clip = [
            self._array_reader.at(stage, location, "tokens")[:MAX_FRAMES_PER_CLIP] for location in token_locations
        ]
        tokens = np.concatenate(tokens_by_clip)  # [frames, codebooks]
        sizes = self._version.stages[stage]["codebook_sizes"]
        statistics_by_codebook = [
            _codebook_statistics(codes, size) for codes, size in zip(tokens.T, sizes, strict=True)
        ]
        return {"clips": len(token_locations), "frames": len(tokens), "books": statistics_by_codebook}

    def with_media(self, clip: dict[str, Any], token_location: dict[str, Any] | None) -> dict[str, Any]:
        """Return the clip with `data:` URLs of its spectrogram, its original audio and its audio decoded from tokens.

        They are under the keys `mel`, `original` and `decoded`. Any that is not available is None. The original gets
        the recipe's loudness gain. The key `ready_made` is True if the user gave tokens in place of audio.
        """
        recording = self._recordings[clip["content"]]
        original_url = mel_url = decoded_url = None
        if not recording["ready_made"]:
            original_url, mel_url = self._original_urls(clip, recording)
            decoded_url = self._decoded_url(token_location) if token_location else None
        return clip | {
            "mel": self._stored_mel_url(clip) or mel_url,
            "original": original_url,
            "decoded": decoded_url,
            "ready_made": recording["ready_made"],
        }

    def _original_urls(self, clip: dict[str, Any], recording: dict[str, Any]) -> tuple[str | None, str | None]:
        """Return URLs of a clip's original audio, and of a spectrogram of that if the store has none."""
        reference = self._verified_reference(recording)
        if reference is None:
            return None, None
        gain_db = clip.get(self._gain_column.name) if self._gain_column else None
        read_samples = cache(lambda: _read_original(reference, gain_db))

        def make_url(kind: str, encode: Callable[[Samples], str]) -> str | None:
            inputs = (kind, clip["content"], gain_db)
            return self.media.get_or_make(inputs, lambda: _encode_if_any(read_samples(), encode))

        original_url = make_url("original", mp3_data_url)
        mel_url = None if self._has_stored_mel(clip) else make_url("mel", _fallback_mel_url)
        return original_url, mel_url

    def _verified_reference(self, recording: dict[str, Any]) -> AudioRef | None:
        """Return a reference to a clip's audio, or None if its file is gone or has changed.

        `recording` has the file's `uri`, the `digest` (hash) that its bytes had when the version was made, and the
        optional keys that locate the clip inside the file.
        """
        try:
            reference = AudioRef(
                recording["uri"],
                files.stat(recording["uri"]),
                cell=recording.get("cell"),
                start_s=recording.get("start_s"),
                end_s=recording.get("end_s"),
                archive_key=recording.get("archive_key"),
                channel=recording.get("channel"),
            )
            if reference.recording not in self._current_digests:
                with AudioOpener([reference]).file(reference) as file:
                    self._current_digests[reference.recording] = digest_stream(file)
        except _READ_ERRORS:
            return None
        return reference if self._current_digests[reference.recording] == recording["digest"] else None

    def _has_stored_mel(self, clip: dict[str, Any]) -> bool:
        return bool(self._mel_column and clip.get(f"{self._mel_column.stage}_at"))

    def _stored_mel_url(self, clip: dict[str, Any]) -> str | None:
        """Return a URL of the start of the clip's stored mel spectrogram, or None if it has none."""
        if not self._mel_column or not self._has_stored_mel(clip):
            return None
        settings = self._version.stages[self._mel_column.stage]
        seconds = min(clip["seconds"], SAMPLE_SECONDS)
        frames = math.ceil(seconds * settings["sample_rate"] / settings["hop_length"])
        return mel_data_url(self._array_reader.of(clip, self._mel_column.name)[:, :frames])

    def _decoded_url(self, token_location: dict[str, Any]) -> str | None:
        """Return a URL of the audio that the start of a clip's stored tokens decode to, or None if there is none."""
        if not self._tokens_column:
            return None
        stage = self._version.stages[self._tokens_column.stage]
        frames = math.ceil(SAMPLE_SECONDS * stage["frame_rate_hz"])
        tokens = self._array_reader.at(self._tokens_column.stage, token_location, "tokens")[:frames]
        # A stage's folder in the store changes whenever its model or its options do.
        inputs = ("decoded", stage["folder"], tokens.tolist())
        return self.media.get_or_make(inputs, lambda: _encode_if_any(self._decode(tokens), mp3_data_url))

    @cached_property
    def _codec(self) -> Codec:
        """Load the codec that made the version's tokens, on first use."""
        assert self._tokens_column
        return load_recorded_codec(self._version.stages[self._tokens_column.stage])

    def _decode(self, tokens: NDArray[Any]) -> Samples | None:
        """Decode tokens to audio at RATE_HZ, or return None if the codec cannot.

        The first failure is recorded in `decoder_error`, and the codec is not tried again.
        """
        if self.decoder_error:
            return None
        try:
            samples = self._codec.decode(tokens)
        except (AudiotokError, ConnectionError) as error:
            self.decoder_error = str(error)
            return None
        block = AudioBlock(samples[:, None], self._codec.geometry.sample_rate_hz)
        return np.concatenate(list(resample_to_mono([block], RATE_HZ)))


def _codebook_statistics(codes: NDArray[Any], size: int) -> dict[str, Any]:
    """Return how well these codes use a codebook with `size` entries.

    The keys are `size`, `used` (the number of different codes), `bits` (their entropy) and `max_bits` (the entropy if
    all codes were equally common).
    """
    counts = np.bincount(codes, minlength=size)[:size]  # The slice drops the pad value, which equals the size.
    probabilities = counts[counts > 0] / counts.sum()
    entropy_bits = abs(float((probabilities * np.log2(probabilities)).sum()))
    return {"size": size, "used": len(probabilities), "bits": entropy_bits, "max_bits": math.log2(size)}


def _read_original(reference: AudioRef, gain_db: float | None) -> Samples | None:
    """Return the start of a clip's original audio at RATE_HZ and with this gain, or None if it cannot be read."""
    start_s = reference.start_s or 0
    end_s = min(reference.end_s or math.inf, start_s + SAMPLE_SECONDS)
    try:
        samples, rate_hz = read_for_listening(reference, start_s, end_s)
    except _READ_ERRORS:
        return None
    resampled = np.concatenate(list(resample_to_mono([AudioBlock(samples[:, None], rate_hz)], RATE_HZ)))
    return apply_gain(resampled[: SAMPLE_SECONDS * RATE_HZ], gain_db)


def _fallback_mel_url(samples: Samples) -> str:
    """Return a URL of the spectrogram of samples at RATE_HZ."""
    padded_mel = MelStage(_FALLBACK_MEL_SETTINGS).process_clip(iter([samples]))["mel"]
    frames = len(samples) // _HOP_LENGTH + 1
    return mel_data_url(padded_mel[:, :frames])


def _encode_if_any(samples: Samples | None, encode: Callable[[Samples], str]) -> str | None:
    return None if samples is None else encode(samples)
