"""Greedy decoding with Whisper, of several clips side by side, and the doubts that its words must pass."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.whisper_features import WHISPER_HOP, WHISPER_RATE_HZ, whisper_features
from audiotok.errors import AudiotokError, BadInput
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.networks.kernel_selection import build_fastest_with_one_copy
from audiotok.models.networks.precision import exact_float32
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.whisper import DECODER_BATCH_SIZE, KVCache, Whisper
from audiotok.models.speech.vad import Vad
from audiotok.models.tensors import open_tensors
from audiotok.models.transformers_loading import quiet_loading

WINDOW_SAMPLES = 30 * WHISPER_RATE_HZ
PAUSE_SAMPLES, PAUSE_CANDIDATES = 3200, 50  # a longer clip is parted in the quietest 0.2 s of each window's last 10 s
MIN_SPEECH_PROB, MIN_SPEECH_FRAMES = 0.9, 3  # what the VAD must find in a window, or Whisper is not asked
LOOP_REPEATS, LOOP_TOKENS = 4, 32  # both must be reached
MULTILINGUAL_VOCAB_SIZE = 51_865  # an English model has fewer


class Transcript(NamedTuple):
    text: str
    language: str | None
    reject_reason: str | None  # why there is no text: "no_speech" or "transcript_loops"


@dataclass(eq=False)
class _Window:
    heard: KVCache | None  # until it is done
    prompt: list[int]
    language: str | None
    said: list[int] = field(default_factory=list)
    loops: bool = False


def ends_in_loop(tokens: list[int]) -> bool:
    """Whether they end in one phrase, over and over."""
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        span = max(LOOP_REPEATS * period, LOOP_TOKENS)
        if span <= len(tokens) and tokens[period - span :] == tokens[-span:-period]:
            return True
    return False


def split_into_windows(blocks: Iterable[Samples]) -> Iterator[Samples]:
    held = np.zeros(0, np.float32)
    for piece in rechunk(blocks, WINDOW_SAMPLES):
        held = np.concatenate([held, piece])
        while len(held) > WINDOW_SAMPLES:
            first = WINDOW_SAMPLES - PAUSE_CANDIDATES * PAUSE_SAMPLES
            power = np.square(held[first:WINDOW_SAMPLES]).reshape(PAUSE_CANDIDATES, -1).sum(axis=1)
            yield held[: (end := first + int(power.argmin()) * PAUSE_SAMPLES + PAUSE_SAMPLES // 2)]
            held = held[end:]
    yield held


class Transcriber:
    def __init__(self, checkpoint: Checkpoint, language: str | None, device: str) -> None:
        from transformers import WhisperConfig, WhisperTokenizer

        with quiet_loading(checkpoint.model):
            config = WhisperConfig.from_pretrained(folder := checkpoint.folder())
            self._tokenizer = WhisperTokenizer.from_pretrained(folder)
            rules = checkpoint.config | checkpoint.read_json("generation_config.json")
        ids = self._tokenizer.get_vocab()
        marks = [
            f"<|{name}|>" for name in ("endoftext", "startoftranscript", "translate", "transcribe", "notimestamps")
        ]
        if lacking := [mark for mark in marks if mark not in ids]:
            raise AudiotokError(f"{checkpoint.model} has no tokenizer with {lacking[0]}. Save its processor beside it.")
        self._end, self._start, translate, transcribe, untimed = (ids[mark] for mark in marks)
        self._languages = {at: mark[2:-2] for mark, at in ids.items() if self._start < at < translate}
        self._task = [transcribe, untimed]
        if not rules.get("is_multilingual", config.vocab_size >= MULTILINGUAL_VOCAB_SIZE):
            self._languages, self._task = {untimed: "en"}, []
        self._choose(checkpoint.model, language)
        self._never, self._not_first = (
            [at for at in rules.get(key) or () if at <= self._end]
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._bands, self._most_tokens, self._vad = config.num_mel_bins, config.max_target_positions, Vad()
        readers = {name: entry.read for name, entry in open_tensors(checkpoint.paths()).items()}

        def build(fused: bool) -> Whisper:
            return Whisper(Weights(checkpoint.model, readers, device, tiled=False, fused=fused), config)

        self._model, self.warnings = build_fastest_with_one_copy(checkpoint.model, device, build, Whisper.trial_logits)

    def _choose(self, model: str, language: str | None) -> None:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if language:
            code = TO_LANGUAGE_CODE.get(language, language)
            if code not in (known := sorted(self._languages.values())):
                raise AudiotokError(f"{model} does not know the language '{language}' (it has: {', '.join(known)}).")
            self._languages = {at: it for at, it in self._languages.items() if it == code}

    def transcribe(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Transcript | BadInput]:
        """In the clips' order. A slot goes to the next window as soon as it is free."""
        waiting: deque[list[_Window] | BadInput] = deque()
        live: list[_Window] = []
        for blocks in clips:
            windows: list[_Window] = []
            try:
                for samples in filter(self._has_speech, split_into_windows(blocks)):
                    windows.append(self._window(samples))
                    live.append(windows[-1])
                    while len(live) == DECODER_BATCH_SIZE:
                        live = self._step(live)
                waiting.append(windows)
            except BadInput as fault:
                waiting.append(fault)
            while waiting and (isinstance(waiting[0], BadInput) or not any(it.heard for it in waiting[0])):
                yield self._outcome(waiting.popleft())
        while live:
            live = self._step(live)
        yield from map(self._outcome, waiting)

    def _has_speech(self, samples: Samples) -> bool:
        """Whisper's own word on this is no use: it says "you" to noise, and large-v3 is sure of it."""
        return (
            sum(int((it >= MIN_SPEECH_PROB).sum()) for _, it in self._vad.speech_probs([samples])) >= MIN_SPEECH_FRAMES
        )

    @torch.inference_mode()
    @exact_float32()
    def _window(self, samples: Samples) -> _Window:
        with whisper_features([np.pad(samples, (0, WINDOW_SAMPLES - len(samples)))], self._bands) as features:
            padded = torch.from_numpy(features.between(0, features.frames))
        return _Window(self._model.encode(padded, len(samples) // WHISPER_HOP), [self._start], None)

    @torch.inference_mode()
    @exact_float32()
    def _step(self, live: list[_Window]) -> list[_Window]:
        """Give those that go on."""
        heard = [it.heard for it in live if it.heard]
        tokens = [(*it.prompt, *it.said)[state.length] for it, state in zip(live, heard, strict=True)]
        for it, state, logits in zip(live, heard, self._model.step(heard, tokens).cpu().numpy(), strict=True):
            if it.language is None:
                mark = max(self._languages, key=logits.__getitem__)
                it.prompt, it.language = [self._start, mark, *self._task], self._languages[mark]
            elif state.length >= len(it.prompt):
                logits[self._never if it.said else self._never + self._not_first] = -np.inf
                it.said.append(int(logits[: self._end + 1].argmax()))  # all that follow the end are marks
                it.loops = state.length == self._most_tokens or ends_in_loop(it.said)
                if it.loops or it.said[-1] == self._end:
                    it.heard = None
        return [it for it in live if it.heard]

    def _outcome(self, windows: list[_Window] | BadInput) -> Transcript | BadInput:
        if isinstance(windows, BadInput):
            return windows
        if any(it.loops for it in windows):
            return Transcript("", windows[0].language, "transcript_loops")
        parts = (self._tokenizer.decode(it.said[:-1], clean_up_tokenization_spaces=False).strip() for it in windows)
        if not any(map(str.isalnum, text := " ".join(filter(None, parts)))):
            return Transcript("", None, "no_speech")
        return Transcript(text, windows[0].language, None)
