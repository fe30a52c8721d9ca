"""Decode several windows of audio with Whisper at once, always taking the likeliest token.

A *window* is up to 30 s of mono audio at 16 kHz, which is the most that Whisper takes. This uses continuous batching:
as soon as one window finishes, another can take its place in the batch. No result depends on the other windows.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.whisper_features import WHISPER_HOP, whisper_features
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.networks.kernel_selection import build_fastest_with_one_copy
from audiotok.models.networks.precision import exact_float32
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.whisper import DECODER_BATCH_SIZE, KVCache, Whisper
from audiotok.models.speech.whisper_config import alignment_heads, read_generation_config, upper_heads
from audiotok.models.speech.whisper_vocabulary import WhisperVocabulary
from audiotok.models.speech.windows import WINDOW_SAMPLES
from audiotok.models.tensors import open_tensors
from audiotok.models.transformers_loading import quiet_loading

# A loop is a phrase that occurs at least this many times in a row, and that also covers at least this many tokens.
LOOP_REPEATS = 4
LOOP_TOKENS = 32


@dataclass(eq=False)
class Decoding:
    """What Whisper makes of one window. The decoder fills this in, and it is complete once `ending` is set."""

    language: str | None  # a code such as "en"; if it starts as None, the decoder detects it
    tokens: list[int] = field(default_factory=list)  # the text, without the end token
    probs: list[float] = field(default_factory=list)  # the probability of each token, and last that of the end token
    language_prob: float = 0  # the probability that Whisper itself gives to `language`
    ending: Literal["end_token", "loop", "token_limit"] | None = None
    # How much each token, and last the end token, attended to each 20 ms of the audio: [heads, tokens + 1, positions].
    # This is set only if the decoding ended with the end token.
    attention: NDArray[np.float32] | None = None


@dataclass
class _Slot:
    """A window that is in the batch."""

    decoding: Decoding
    kv_cache: KVCache
    audio_frames: int  # how many of the window's log-mel frames are not padding
    prompt: list[int]  # only the start token, until the first step has been taken


def ends_in_loop(tokens: list[int]) -> bool:
    """Return True if the tokens end with one phrase repeated over and over."""
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        loop_length = max(LOOP_REPEATS * period, LOOP_TOKENS)
        if loop_length > len(tokens):
            continue
        last_tokens = tokens[-loop_length:]
        # Tokens repeat with this period if they are unchanged when shifted by the period.
        if last_tokens[period:] == last_tokens[:-period]:
            return True
    return False


def _probability(logits: NDArray[np.float32], token: int) -> float:
    """Return one token's value in the softmax of the logits."""
    return float(1 / np.exp(logits - logits[token]).sum())


class WhisperDecoder:
    """A loaded Whisper model and its batch. Call `add` while it `has_room`, and `step` until it `is_empty`.

    With `exact`, the encoder keeps all of a window's padding, as transformers does.
    """

    def __init__(self, checkpoint: Checkpoint, device: str, exact: bool = False) -> None:
        from transformers import WhisperConfig

        self.vocabulary = WhisperVocabulary(checkpoint)
        with quiet_loading(checkpoint.model):
            config = WhisperConfig.from_pretrained(checkpoint.folder())
        generation_config = config.to_dict() | read_generation_config(checkpoint)
        self.has_alignment_heads = bool(alignment_heads(generation_config))
        self._heads = alignment_heads(generation_config) or upper_heads(generation_config)
        self._mel_bands = config.num_mel_bins
        self._max_tokens = config.max_target_positions
        self._exact = exact
        self._batch: list[_Slot] = []

        readers = {name: tensor.read for name, tensor in open_tensors(checkpoint.paths()).items()}

        def build(fused: bool) -> Whisper:
            return Whisper(Weights(checkpoint.model, readers, device, tiled=False, fused=fused), config)

        self._model, self.warnings = build_fastest_with_one_copy(checkpoint.model, device, build, Whisper.trial_logits)

    @property
    def has_room(self) -> bool:
        return len(self._batch) < DECODER_BATCH_SIZE

    @property
    def is_empty(self) -> bool:
        return not self._batch

    def clear(self) -> None:
        """Drop the windows that are in the batch, such as those that a failed job left behind."""
        self._batch = []

    @torch.inference_mode()
    @exact_float32()
    def add(self, samples: Samples, decoding: Decoding) -> None:
        """Pad a window to 30 s, run Whisper's encoder on it, and put it in the batch. `decoding` gets its result."""
        padded = np.pad(samples, (0, WINDOW_SAMPLES - len(samples)))
        with whisper_features([padded], self._mel_bands) as features:
            log_mel = torch.from_numpy(features.between(0, features.frames))
        audio_frames = len(samples) // WHISPER_HOP
        kv_cache = self._model.encode(log_mel, audio_frames, self._exact)
        self._batch.append(_Slot(decoding, kv_cache, audio_frames, prompt=[self.vocabulary.start_token]))

    @torch.inference_mode()
    @exact_float32()
    def step(self) -> list[Decoding]:
        """Advance every window of the batch by one token. Remove those that have now ended, and return them."""
        input_tokens = []
        for slot in self._batch:
            sequence = slot.prompt + slot.decoding.tokens
            input_tokens.append(sequence[slot.kv_cache.length])
        caches = [slot.kv_cache for slot in self._batch]
        batch_logits = self._model.step(caches, input_tokens).cpu().numpy()

        for slot, logits in zip(self._batch, batch_logits, strict=True):
            if slot.kv_cache.length == 1:
                self._choose_language(slot, logits)
            elif slot.kv_cache.length >= len(slot.prompt):  # Before that, the decoder is still being fed the prompt.
                self._choose_token(slot, logits)

        finished = [slot.decoding for slot in self._batch if slot.decoding.ending]
        self._batch = [slot for slot in self._batch if not slot.decoding.ending]
        return finished

    def _choose_language(self, slot: _Slot, logits: NDArray[np.float32]) -> None:
        """Complete a window's prompt, with the likeliest language if it was given none."""
        token_by_language = self.vocabulary.token_by_language
        decoding = slot.decoding
        if decoding.language is None:
            decoding.language = max(token_by_language, key=lambda code: logits[token_by_language[code]])
        decoding.language_prob = _probability(logits, token_by_language[decoding.language])
        slot.prompt = self.vocabulary.prompt(decoding.language)

    def _choose_token(self, slot: _Slot, logits: NDArray[np.float32]) -> None:
        """Add the likeliest token that is not suppressed to a window's text, or end it. This overwrites `logits`."""
        decoding = slot.decoding
        logits[self.vocabulary.suppressed_tokens] = -np.inf
        if not decoding.tokens:
            logits[self.vocabulary.suppressed_first_tokens] = -np.inf
        allowed_logits = logits[: self.vocabulary.end_token + 1]  # All later tokens are special tokens.
        token = int(allowed_logits.argmax())
        decoding.probs.append(_probability(allowed_logits, token))

        if token == self.vocabulary.end_token:
            decoding.ending = "end_token"
            decoding.attention = self._attention(slot)
            return
        decoding.tokens.append(token)
        if ends_in_loop(decoding.tokens):
            decoding.ending = "loop"
        elif slot.kv_cache.length == self._max_tokens:
            decoding.ending = "token_limit"

    def _attention(self, slot: _Slot) -> NDArray[np.float32]:
        """Return the value of `Decoding.attention` for a window that has just ended."""
        scores = self._model.attention_scores(slot.kv_cache, self._heads, slot.audio_frames)
        # The query of each token chooses the next token, so the text's first token belongs to the prompt's last query.
        text_scores = scores[:, len(slot.prompt) - 1 :]
        return text_scores.softmax(dim=-1).cpu().numpy()
