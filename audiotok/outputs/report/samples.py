"""The few clips that a report shows and plays, and the use of each codebook."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from audiotok.audio.blocks import AudioBlock, resample_to_mono
from audiotok.audio.chunking import Samples
from audiotok.audio.lufs import apply_gain
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_stream
from audiotok.models.codecs import load_recorded_codec
from audiotok.models.codecs.base import Codec
from audiotok.outputs.report.data_urls import RATE_HZ, mel_data_url, mp3_data_url
from audiotok.stages.mel import MelSettings, MelStage
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

SAMPLE_SECONDS = 10  # of each sample
MAX_FRAMES_PER_CLIP = 2000  # of each clip that the codebooks' use is counted over
_PICTURE = MelSettings(
    sample_rate=RATE_HZ, x_res=SAMPLE_SECONDS * RATE_HZ // 512, y_res=128, n_fft=1024, hop_length=512
)


class ReportSampler:
    def __init__(self, version: Version, recordings: dict[str, dict[str, Any]]) -> None:
        self._version, self._recordings = version, recordings
        self._stored = ArrayReader(version)
        self._tokens, self._mel = version.column("tokens"), version.column("mel")
        self._gain = version.gain
        self.no_decoder: str | None = None

    def codebooks(self, places: list[dict[str, Any]]) -> dict[str, Any] | None:
        """For each codebook, the share of its codes that occur, and their entropy over the most that it could be."""
        if not places:
            return None
        manifest = self._version.manifest
        stage = self._tokens.stage if manifest["clips"] and self._tokens else manifest["pairing"]["tokens"]
        tokens = np.concatenate([self._stored.at(stage, at, "tokens")[:MAX_FRAMES_PER_CLIP] for at in places])
        books = []
        for codes, size in zip(tokens.T, self._version.stages[stage]["codebook_sizes"], strict=True):
            counts = np.bincount(codes, minlength=size)[:size]
            shares = counts[counts > 0] / counts.sum()
            bits = abs(float((shares * np.log2(shares)).sum()))
            books.append({"size": size, "used": len(shares), "bits": bits, "most_bits": math.log2(size)})
        return {"clips": len(places), "frames": len(tokens), "books": books}

    def sample(self, clip: dict[str, Any], tokens_at: dict[str, Any] | None) -> dict[str, Any]:
        original = self._original(self._recordings[clip["content"]])
        if original is not None and self._gain:
            original = apply_gain(original, clip.get(self._gain.name))
        decoded = (
            self._decoded(tokens_at) if tokens_at and not self._recordings[clip["content"]]["ready_made"] else None
        )
        image = None
        if self._mel and clip.get(f"{self._mel.stage}_at"):
            it = self._version.stages[self._mel.stage]
            frames = min(clip["seconds"], SAMPLE_SECONDS) * it["sample_rate"] / it["hop_length"]
            image = self._stored.of(clip, self._mel.name)[:, : math.ceil(frames)]
        elif original is not None:
            image = MelStage(_PICTURE).process_clip(iter([original]))["mel"][
                :, : len(original) // _PICTURE.hop_length + 1
            ]
        return clip | {
            "mel": None if image is None else mel_data_url(image),
            "original": None if original is None else mp3_data_url(original),
            "decoded": None if decoded is None else mp3_data_url(decoded),
            "ready_made": self._recordings[clip["content"]]["ready_made"],
        }

    @staticmethod
    def _original(recording: dict[str, Any]) -> Samples | None:
        """None where the file is gone, or is no longer the one that the version was made from."""
        if recording["ready_made"]:
            return None
        try:
            place = (recording.get(key) for key in ("cell", "start_s", "end_s", "archive_key", "channel"))
            reference = AudioRef(recording["uri"], files.stat(recording["uri"]), *place)
            opener = AudioOpener([reference])
            with opener.file(reference) as file:
                if digest_stream(file) != recording["digest"]:
                    return None
            return np.concatenate(list(resample_to_mono(opener.blocks(reference, SAMPLE_SECONDS), RATE_HZ)))[
                : SAMPLE_SECONDS * RATE_HZ
            ]
        except (AudiotokError, FileNotFoundError, IndexError, NotADirectoryError, PermissionError):
            return None

    @cached_property
    def _codec(self) -> Codec:
        assert self._tokens
        return load_recorded_codec(self._version.stages[self._tokens.stage])

    def _decoded(self, at: dict[str, Any]) -> Samples | None:
        if self.no_decoder or not self._tokens:
            return None
        frames = math.ceil(SAMPLE_SECONDS * self._version.stages[self._tokens.stage]["frame_rate_hz"])
        tokens = self._stored.at(self._tokens.stage, at, "tokens")[:frames]
        try:
            samples = self._codec.decode(tokens)
        except (AudiotokError, ConnectionError) as error:
            self.no_decoder = str(error)
            return None
        return np.concatenate(
            list(resample_to_mono([AudioBlock(samples[:, None], self._codec.geometry.sample_rate_hz)], RATE_HZ))
        )
