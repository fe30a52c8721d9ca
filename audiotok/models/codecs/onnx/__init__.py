"""Speech tokenizers in ONNX format, such as CosyVoice's, which give one codebook.

Such a model takes log-mel features and not audio. The *front end* is the code that computes those features: Whisper's
by default, or the one in `htk.py`.

A *frame* here is one row of those features, and several frames give one token. A *checkpoint* describes the model's
files and holds its config. A clip arrives as *blocks*, which are consecutive arrays of its samples.
"""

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
from audiotok.models.onnx_models import cpu_fallback_warnings
from audiotok.models.tensors import open_tensors

# A long clip is encoded as S3Tokenizer does it: in windows of 30 s that start every 26 s. Where two windows overlap,
# each loses the tokens of the 2 s at its edge. These sizes count feature frames.
WINDOW_FRAMES = 3000
EDGE_FRAMES = 200
HTK_MAX_SECONDS = 600  # The htk front end takes a clip whole.
V1_CODEBOOK_SIZE = 4096  # of CosyVoice v1, which gives 50 or 25 tokens a second
V2_CODEBOOK_SIZE = 6561  # of CosyVoice v2 and v3, which give 25 tokens a second


def measure_graph(checkpoint: Checkpoint) -> Checkpoint:
    """Run an ONNX tokenizer once, and return its checkpoint with the measured facts added to the config.

    The new keys are `bands` (mel bands), `frames_a_token` (feature frames per token), and `has_v1_table` (whether the
    graph has a codebook of CosyVoice v1's size).
    """
    path = checkpoint.paths()[0]
    graph = TokenizerGraph(path, "cpu")
    bands = graph.bands or checkpoint.config.get("n_mels", DEFAULT_MEL_BANDS)
    num_frames = 2 * EDGE_FRAMES
    num_tokens = len(graph(np.zeros((num_frames, bands), np.float32)))
    # Each token must cover a whole number of frames, and a window's edge must hold a whole number of tokens.
    if num_tokens == 0 or num_frames % num_tokens != 0 or EDGE_FRAMES % (num_frames // num_tokens) != 0:
        raise AudiotokError(
            f"{path} gave {num_tokens} tokens for {num_frames} frames, which is not one for every few frames."
        )
    # Version 1 looks its codes up in a table. Later versions quantize by rounding, and have no table.
    shapes = [tensor.shape for tensor in open_tensors([path]).values()]
    has_v1_table = any(len(shape) == 2 and V1_CODEBOOK_SIZE in shape for shape in shapes)
    measured = {"bands": bands, "frames_a_token": num_frames // num_tokens, "has_v1_table": has_v1_table}
    return replace(checkpoint, config=checkpoint.config | measured)


def _guess_codebook_size(checkpoint: Checkpoint) -> int | None:
    """Return the codebook size of the CosyVoice version that a measured graph resembles, or None if there is none."""
    frames_per_token = checkpoint.config["frames_a_token"]
    if frames_per_token == 2:
        return V1_CODEBOOK_SIZE
    if frames_per_token == 4:
        # The first release did not record `has_v1_table`, so in a store that it wrote, the file's name decides.
        is_v1 = checkpoint.config.get("has_v1_table", checkpoint.file_names[0].endswith("_v1.onnx"))
        return V1_CODEBOOK_SIZE if is_v1 else V2_CODEBOOK_SIZE
    return None


class OnnxTokenizer(ClipByClip):
    """A codec that runs an ONNX speech tokenizer. Its checkpoint must have been through `measure_graph`."""

    kind = "onnx"
    revision = 1
    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        """Choose the front end, and work out the sample rate, the samples per token and the codebook size."""
        self.checkpoint = checkpoint
        self._bands = checkpoint.config["bands"]
        self._frames_per_token = checkpoint.config["frames_a_token"]
        self._htk = parse_codec_config(HtkFrontend, checkpoint) if settings.frontend == "htk" else None
        codebook_size = settings.codebook_size or _guess_codebook_size(checkpoint)
        if not codebook_size:
            raise AudiotokError(f"The graph of {settings.model} does not state its vocabulary. Set codebook_size.")
        rate_hz = self._htk.audio_sample_rate if self._htk else WHISPER_RATE_HZ
        hop = self._htk.hop_length if self._htk else WHISPER_HOP
        self.geometry = Geometry(rate_hz, hop * self._frames_per_token, (codebook_size,)).first(settings.codebooks)

    def options(self) -> dict[str, Any]:
        return {"frontend": "htk" if self._htk else "whisper"}

    def load(self, device: str) -> None:
        """Open the ONNX graph. Set a warning if a GPU was asked for and onnxruntime cannot use it."""
        super().load(device)
        self._graph = TokenizerGraph(self.checkpoint.paths()[0], device)
        self.warnings = cpu_fallback_warnings(self._graph.session, device, self.checkpoint.model)

    @property
    def resamples_plainly(self) -> bool:
        """Return True if the default resampler is used. The htk front end has its own."""
        return not self._htk

    def resample(self, blocks: Iterable[AudioBlock]) -> Iterator[Samples]:
        """Convert a clip to mono at the codec's sample rate. The htk front end does this to the whole clip at once."""
        if not self._htk:
            yield from super().resample(blocks)
            return
        later_blocks = iter(blocks)
        first_block = next(later_blocks)
        mono_blocks = (block.mono() for block in chain([first_block], later_blocks))
        samples = read_whole_clip(mono_blocks, first_block.rate_hz, HTK_MAX_SECONDS, "The htk front end")
        yield self._htk.resampled(samples, first_block.rate_hz)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Return one clip's tokens [tokens, 1]. Raise AudiotokError if any token is outside the codebook."""
        if self._htk:
            features = self._htk.features(np.concatenate(list(blocks)), self._bands)
            tokens = self._graph(features)
        else:
            tokens = np.concatenate(list(self._encode_in_windows(blocks)))
        codebook_size = self.geometry.codebook_sizes[0]
        if tokens.min() < 0 or tokens.max() >= codebook_size:
            raise AudiotokError(
                f"The graph gave tokens from {tokens.min()} to {tokens.max()}, outside a codebook of "
                f"{codebook_size}. Set codebook_size."
            )
        return tokens

    def _encode_in_windows(self, blocks: Iterable[Samples]) -> Iterator[Tokens]:
        """Compute Whisper's features for a clip, and yield the tokens [tokens, 1] of each overlapping window of them.

        Where two windows overlap, each drops the tokens of its half of the overlap, so that no token is repeated.
        """
        edge_tokens = EDGE_FRAMES // self._frames_per_token
        overlap_frames = 2 * EDGE_FRAMES
        with whisper_features(blocks, self._bands) as features:
            # Stop with the first window that reaches the clip's end. One more would add fewer tokens than it removed.
            start_limit = max(features.frames - overlap_frames, 1)
            for start in range(0, start_limit, WINDOW_FRAMES - overlap_frames):
                end = min(start + WINDOW_FRAMES, features.frames)
                tokens = self._graph(features.between(start, end))
                keep_from = 0 if start == 0 else edge_tokens
                keep_until = None if end == features.frames else -edge_tokens
                yield tokens[keep_from:keep_until]
