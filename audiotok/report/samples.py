"""The few clips that a report shows and plays, and the use of each codebook."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from audiotok.audio.decode import Block, resampled
from audiotok.audio.pieces import Samples
from audiotok.audio.references import AudioRef, Opener
from audiotok.codecs import recorded_codec
from audiotok.codecs.base import Codec
from audiotok.dataset.reader import Results
from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.report.media import RATE_HZ, mel_url, sound_url
from audiotok.stages.mel import Mel, MelSettings
from audiotok.store.versions import Version

SECONDS = 10  # of each sample
MOST_FRAMES = 2000  # of each clip that the codebooks' use is counted over
_PICTURE = MelSettings(sample_rate=RATE_HZ, x_res=SECONDS * RATE_HZ // 512, y_res=128, n_fft=1024, hop_length=512)


class Sampler:
    def __init__(self, version: Version, recordings: dict[str, dict[str, Any]]) -> None:
        self._version, self._recordings = version, recordings
        self._results = Results(version)
        self.no_decoder: str | None = None

    def codebooks(self, places: list[dict[str, Any]]) -> dict[str, Any] | None:
        """For each codebook, the share of its codes that occur, and their entropy over the most that it could be."""
        if not places:
            return None
        of_clips = self._version.manifest["clips"] and "codec" in self._version.stages
        stage = "codec" if of_clips else self._version.manifest["pairing"]["tokens"]
        tokens = np.concatenate([self._results.at(stage, at, "tokens")[:MOST_FRAMES] for at in places])
        books = []
        for codes, size in zip(tokens.T, self._version.stages[stage]["codebook_sizes"], strict=True):
            counts = np.bincount(codes, minlength=size)[:size]
            shares = counts[counts > 0] / counts.sum()
            bits = abs(float((shares * np.log2(shares)).sum()))
            books.append({"size": size, "used": len(shares), "bits": bits, "most_bits": math.log2(size)})
        return {"clips": len(places), "frames": len(tokens), "books": books}

    def sample(self, clip: dict[str, Any], tokens_at: dict[str, Any] | None) -> dict[str, Any]:
        original = self._original(self._recordings[clip["content"]])
        decoded = (
            self._decoded(tokens_at) if tokens_at and not self._recordings[clip["content"]]["ready_made"] else None
        )
        image = None
        if clip.get("mel_at"):
            it = self._version.stages["mel"]
            frames = min(clip["seconds"], SECONDS) * it["sample_rate"] / it["hop_length"]
            image = self._results.of(clip, "mel")[:, : math.ceil(frames)]
        elif original is not None:
            image = Mel(_PICTURE).process_clip(iter([original]))["mel"][:, : len(original) // _PICTURE.hop_length + 1]
        return clip | {
            "mel": None if image is None else mel_url(image),
            "original": None if original is None else sound_url(original),
            "decoded": None if decoded is None else sound_url(decoded),
            "ready_made": self._recordings[clip["content"]]["ready_made"],
        }

    @staticmethod
    def _original(recording: dict[str, Any]) -> Samples | None:
        """None where the file is gone, or is no longer the one that the version was made from."""
        if recording["ready_made"]:
            return None
        try:
            place = (recording[key] for key in ("cell", "start_s", "end_s"))
            reference = AudioRef(recording["uri"], files.stamp(recording["uri"]), *place)
            opener = Opener([reference])
            with opener.local_file(reference) as path:
                if digest_file(path) != recording["digest"]:
                    return None
            return np.concatenate(list(resampled(opener.blocks(reference, SECONDS), RATE_HZ)))[: SECONDS * RATE_HZ]
        except (AudiotokError, FileNotFoundError, IndexError, NotADirectoryError, PermissionError):
            return None

    @cached_property
    def _codec(self) -> Codec:
        return recorded_codec(self._version.stages["codec"])

    def _decoded(self, at: dict[str, Any]) -> Samples | None:
        if self.no_decoder:
            return None
        tokens = self._results.at("codec", at, "tokens")[
            : math.ceil(SECONDS * self._version.stages["codec"]["frame_rate_hz"])
        ]
        try:
            samples = self._codec.decode(tokens)
        except (AudiotokError, ConnectionError) as error:
            self.no_decoder = str(error)
            return None
        return np.concatenate(list(resampled([Block(samples[:, None], self._codec.geometry.sample_rate_hz)], RATE_HZ)))
