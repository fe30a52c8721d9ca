"""ONNX speech tokenizers of CosyVoice's kind."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from audiotok.audio.blocks import AudioBlock
from audiotok.audio.chunking import Samples, read_whole_clip
from audiotok.audio.whisper_features import WHISPER_HOP, WHISPER_RATE_HZ, whisper_features
from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import ClipByClip, CodecSettings, Geometry, Tokens, parse_codec_config
from audiotok.models.codecs.onnx.graph import DEFAULT_MEL_BANDS, TokenizerGraph
from audiotok.models.codecs.onnx.htk import HtkFrontend
from audiotok.models.tensors import open_tensors

# S3Tokenizer's windows, in feature frames: 30 s, every 26 s, less 2 s at each inner edge.
WINDOW_FRAMES, EDGE_FRAMES = 3000, 200
HTK_MAX_SECONDS = 600
V1_CODEBOOK_SIZE, V2_CODEBOOK_SIZE = (
    4096,
    6561,
)  # CosyVoice's. v1 gives 50 or 25 tokens a second, and v2 and v3 give 25.


def measure_graph(checkpoint: Checkpoint) -> Checkpoint:
    """A graph does not state its rate, so run it once, and keep the answer with its config."""
    path = checkpoint.paths()[0]
    graph = TokenizerGraph(path, "cpu")
    bands = graph.bands or checkpoint.config.get("n_mels", DEFAULT_MEL_BANDS)
    tokens = len(graph(np.zeros((2 * EDGE_FRAMES, bands), np.float32)))
    if not tokens or EDGE_FRAMES % (stride := 2 * EDGE_FRAMES / tokens) or stride % 1:
        raise AudiotokError(
            f"{path} gave {tokens} tokens for {2 * EDGE_FRAMES} frames, which is not one for every few frames."
        )
    # v1 looks its codes up in a table. The later ones round, and have none.
    has_table = any(len(it.shape) == 2 and V1_CODEBOOK_SIZE in it.shape for it in open_tensors([path]).values())
    found = {"bands": bands, "frames_a_token": int(stride), "has_v1_table": has_table}
    return replace(checkpoint, config=checkpoint.config | found)


class OnnxTokenizer(ClipByClip):
    kind = "onnx"
    revision = 1
    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        self._bands, self._stride = checkpoint.config["bands"], checkpoint.config["frames_a_token"]
        self._htk = parse_codec_config(HtkFrontend, checkpoint) if settings.frontend == "htk" else None
        # A store of the first release recorded no `has_v1_table`.
        is_v1 = checkpoint.config.get("has_v1_table", checkpoint.file_names[0].endswith("_v1.onnx"))
        usual = {2: V1_CODEBOOK_SIZE, 4: V1_CODEBOOK_SIZE if is_v1 else V2_CODEBOOK_SIZE}  # by feature frames a token
        if not (size := settings.codebook_size or usual.get(self._stride)):
            raise AudiotokError(f"The graph of {settings.model} does not state its vocabulary. Set codebook_size.")
        rate_hz, hop = (
            (self._htk.audio_sample_rate, self._htk.hop_length) if self._htk else (WHISPER_RATE_HZ, WHISPER_HOP)
        )
        self.geometry = Geometry(rate_hz, hop * self._stride, (size,)).first(settings.codebooks)

    def options(self) -> dict[str, Any]:
        return {"frontend": "htk" if self._htk else "whisper"}

    def load(self, device: str) -> None:
        super().load(device)
        self._graph = TokenizerGraph(self.checkpoint.paths()[0], device)
        if device != "cpu" and not self._graph.is_on_gpu:
            self.warnings = [
                f"onnxruntime cannot use {device}, so {self.checkpoint.model} runs on one CPU core for each GPU. "
                "Install the onnx-gpu extra in place of onnx, or set `device: cpu` to use every core."
            ]

    @property
    def resamples_plainly(self) -> bool:
        return not self._htk

    def resample(self, blocks: Iterable[AudioBlock]) -> Iterator[Samples]:
        if not self._htk:
            yield from super().resample(blocks)
            return
        first = next(blocks := iter(blocks))
        samples = read_whole_clip(
            map(AudioBlock.mono, chain([first], blocks)), first.rate_hz, HTK_MAX_SECONDS, "The htk front end"
        )
        yield self._htk.resampled(samples, first.rate_hz)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        if self._htk:
            tokens = self._graph(self._htk.features(np.concatenate(list(blocks)), self._bands))
        else:
            tokens = np.concatenate(list(self._windows(blocks)))
        if tokens.min() < 0 or tokens.max() >= self.geometry.codebook_sizes[0]:
            raise AudiotokError(
                f"The graph gave tokens from {tokens.min()} to {tokens.max()}, outside a codebook of "
                f"{self.geometry.codebook_sizes[0]}. Set codebook_size."
            )
        return tokens

    def _windows(self, blocks: Iterable[Samples]) -> Iterator[Tokens]:
        """The first window to reach the end is the last. One more would be trimmed to less than it took away."""
        edge = EDGE_FRAMES // self._stride
        with whisper_features(blocks, self._bands) as features:
            for start in range(0, max(features.frames - 2 * EDGE_FRAMES, 1), WINDOW_FRAMES - 2 * EDGE_FRAMES):
                end = min(start + WINDOW_FRAMES, features.frames)
                tokens = self._graph(features.between(start, end))
                yield tokens[edge if start else 0 : -edge if end < features.frames else None]
