"""Decode several windows of audio with Whisper at once, always taking the likeliest token.

A *window* is up to 30 s of mono audio at 16 kHz, which is the most that Whisper takes. This uses continuous batching:
as soon as one window finishes, another can take its place in the batch. No result depends on the other windows.

Decoding goes in *rounds* of steps, after each of which the host reads the tokens and ends the windows that are done. On
a GPU, the host reads a round's tokens only after it has queued the next round, so the GPU never waits for the host.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from audiotok.models.checkpoints import Checkpoint
from audiotok.models.networks.kernel_selection import build_fastest_with_one_copy
from audiotok.models.networks.precision import exact_float32
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.whisper import KVCache, Whisper
from audiotok.models.networks.whisper_pack import LogMel
from audiotok.models.speech.greedy_search import GreedySearch, PendingTables
from audiotok.models.speech.whisper_config import alignment_heads, read_generation_config, upper_heads
from audiotok.models.speech.whisper_vocabulary import LANGUAGE_POSITION, WhisperVocabulary
from audiotok.models.tensors import open_tensors
from audiotok.models.transformers_loading import quiet_loading

GPU_STEPS_PER_ROUND = 4
# A loop is a phrase that occurs at least this many times in a row, and that also covers at least this many tokens.
LOOP_REPEATS = 4
LOOP_TOKENS = 32


@dataclass(eq=False)
class Decoding:
    """Whisper's result for one window. The decoder fills this in, and it is complete once `ending` is set."""

    language: str | None  # a code such as "en"; if it starts as None, the decoder detects it
    tokens: list[int] = field(default_factory=list)  # the text, without the end token
    probs: list[float] = field(default_factory=list)  # the probability of each token, and then of the end token
    language_prob: float = 0  # the probability that Whisper itself gives to `language`
    ending: Literal["end_token", "loop", "token_limit"] | None = None
    # How much each token, and then the end token, attended to each 20 ms of the audio: [1, tokens + 1, positions].
    # This is set only if the decoding ended with the end token.
    attention: NDArray[np.float32] | None = None


@dataclass(eq=False)
class _ActiveWindow:
    """A window that is in the batch."""

    decoding: Decoding
    kv_cache: KVCache
    audio_frames: int  # how many of the window's log-mel frames are not padding


class _Round(NamedTuple):
    """A round of steps whose tokens the host has not yet read."""

    wait_for_tables: PendingTables
    last_index_by_window: dict[_ActiveWindow, int]  # the place of the last token that the round chose


def ends_in_loop(tokens: list[int]) -> bool:
    """Return True if the tokens end with one phrase repeated over and over."""
    if len(tokens) < LOOP_TOKENS:
        return False
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        loop_length = max(LOOP_REPEATS * period, LOOP_TOKENS)
        if tokens[-1] != tokens[-1 - period]:  # This quick test rules out most periods.
            continue
        last_tokens = tokens[-loop_length:]
        # Tokens repeat with this period if they are unchanged when shifted by the period.
        if last_tokens[period:] == last_tokens[:-period]:
            return True
    return False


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
        heads = alignment_heads(generation_config) or upper_heads(generation_config)
        self.mel_bands: int = config.num_mel_bins
        readers = {name: tensor.read for name, tensor in open_tensors(checkpoint.paths()).items()}

        def build(fused: bool) -> Whisper:
            weights = Weights(checkpoint.model, readers, device, tiled=False, fused=fused)
            if not fused:
                return Whisper(weights, config)
            from audiotok.models.networks.whisper_fused import FusedWhisper  # imported late, because it needs Triton

            return FusedWhisper(weights, config)

        self._model, self.warnings = build_fastest_with_one_copy(checkpoint.model, device, build, Whisper.trial_logits)
        self.search = GreedySearch(self._model, self.vocabulary, heads, exact)
        self.runs_ahead = device != "cpu"  # On a CPU, a step past a text's end would take time from the other windows.
        self.clear()

    def clear(self) -> None:
        """Drop the windows that are in the batch, such as those that a failed job left behind."""
        self._unstarted: list[tuple[LogMel, Decoding]] = []
        self._active_by_slot: dict[int, _ActiveWindow] = {}
        self._unread_rounds: deque[_Round] = deque()
        self._awaiting_attention: list[tuple[Decoding, Callable[[], NDArray[np.float32]]]] = []

    @property
    def has_room(self) -> bool:
        return len(self._unstarted) + len(self._active_by_slot) < self.search.slot_count

    @property
    def is_empty(self) -> bool:
        return not (self._unstarted or self._active_by_slot or self._awaiting_attention)

    def add(self, log_mel: LogMel, decoding: Decoding) -> None:
        """Put a window in the batch. `decoding` gets its result."""
        self._unstarted.append((log_mel, decoding))

    @torch.inference_mode()
    @exact_float32()
    def step(self) -> list[Decoding]:
        """Run one round. Return the decodings that have become complete, and free their places in the batch."""
        self._encode_new_windows()
        self._queue_round()
        complete = self._collect_attention()
        if len(self._unread_rounds) > (1 if self.runs_ahead else 0):
            complete += self._read_round(self._unread_rounds.popleft())
        return complete if self.runs_ahead else complete + self._collect_attention()

    def _encode_new_windows(self) -> None:
        if not self._unstarted:
            return
        log_mels, decodings = zip(*self._unstarted, strict=True)
        self._unstarted = []
        free_slots = [slot for slot in range(self.search.slot_count) if slot not in self._active_by_slot]
        languages = [decoding.language for decoding in decodings]
        caches = self.search.start(log_mels, languages, free_slots[: len(log_mels)])
        for log_mel, decoding, cache in zip(log_mels, decodings, caches, strict=True):
            self._active_by_slot[cache.slot] = _ActiveWindow(decoding, cache, log_mel.audio_frames)

    def _queue_round(self) -> None:
        windows = self._active_by_slot.values()
        for _ in range(GPU_STEPS_PER_ROUND if self.runs_ahead else 1):
            if caches := [window.kv_cache for window in windows if window.kv_cache.length < self.search.max_tokens]:
                self.search.advance(caches)
        last_index_by_window = {window: window.kv_cache.length for window in windows}
        self._unread_rounds.append(_Round(self.search.start_reading(), last_index_by_window))

    def _read_round(self, unread: _Round) -> list[Decoding]:
        """Add a round's tokens to their texts, and remove the windows that ended. Return those with no end token."""
        tokens, probs = unread.wait_for_tables()
        without_end_token: list[Decoding] = []
        for window, last_index in unread.last_index_by_window.items():
            decoding, slot = window.decoding, window.kv_cache.slot
            if decoding.ending:  # It ended in the round before, after this round had been queued.
                continue
            self._read_tokens(window, tokens[slot, : last_index + 1], probs[slot])
            if decoding.ending == "end_token":
                end_index = self.vocabulary.prompt_length + len(decoding.tokens)
                wait = self.search.start_reading_attention(window.kv_cache, window.audio_frames, end_index)
                self._awaiting_attention.append((decoding, wait))
            elif decoding.ending:
                without_end_token.append(decoding)
            if decoding.ending:
                del self._active_by_slot[slot]
        return without_end_token

    def _read_tokens(self, window: _ActiveWindow, tokens: NDArray[np.int64], probs: NDArray[np.float32]) -> None:
        """Bring a window's decoding up to date with its row of tokens, which starts with the prompt."""
        decoding = window.decoding
        decoding.language = self.vocabulary.language_by_token[int(tokens[LANGUAGE_POSITION])]
        decoding.language_prob = float(probs[LANGUAGE_POSITION])
        for index in range(self.vocabulary.prompt_length + len(decoding.tokens), len(tokens)):
            decoding.probs.append(float(probs[index]))
            if tokens[index] == self.vocabulary.end_token:
                decoding.ending = "end_token"
                return
            decoding.tokens.append(int(tokens[index]))
            if ends_in_loop(decoding.tokens):
                decoding.ending = "loop"
                return
            if index == self.search.max_tokens:
                decoding.ending = "token_limit"

    def _collect_attention(self) -> list[Decoding]:
        """Complete and return the decodings that were waiting only for their attention."""
        waiting, self._awaiting_attention = self._awaiting_attention, []
        for decoding, wait in waiting:
            decoding.attention = wait()
        return [decoding for decoding, _ in waiting]
