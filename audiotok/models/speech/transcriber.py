"""Transcribe clips with Whisper, by greedy decoding of several windows at once.

A *window* is up to 30 s of a clip, which is the most that Whisper takes. A clip gets a reject reason in place of a text
if it has no speech, or if Whisper falls into a loop and repeats one phrase.

A clip arrives as *blocks*, which are consecutive arrays of its samples. *VAD* is voice activity detection. BadInput is
the error that reading the blocks raises if the audio file is damaged.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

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
# A longer clip is split in the quietest 0.2 s of each window's last 10 s.
PAUSE_SAMPLES = 3200
PAUSE_CANDIDATES = 50
# A window goes to Whisper only if the voice activity detector (VAD) gives this many frames this probability of speech.
MIN_SPEECH_FRAMES = 3
MIN_SPEECH_PROB = 0.9
# A loop is a phrase that occurs at least this many times in a row, and that also covers at least this many tokens.
LOOP_REPEATS = 4
LOOP_TOKENS = 32
MULTILINGUAL_VOCAB_SIZE = 51_865  # An English-only model has fewer tokens.


class Transcript(NamedTuple):
    """The result for one clip. The text is empty if the clip has a reject reason."""

    text: str
    language: str | None  # a code such as "en"
    reject_reason: str | None  # why there is no text: "no_speech" or "transcript_loops"


@dataclass(eq=False)
class _Window:
    """The state of decoding for one window."""

    kv_cache: KVCache | None  # None once the window is finished, which frees its memory
    prompt: list[int]  # only the start token, until the language is known
    language: str | None = None
    tokens: list[int] = field(default_factory=list)  # generated so far
    is_looping: bool = False

    @property
    def is_finished(self) -> bool:
        return self.kv_cache is None


# A clip's windows that have speech, or the error that reading its audio raised.
_ClipWindows = list[_Window] | BadInput


def ends_in_loop(tokens: list[int]) -> bool:
    """Return True if the tokens end with one phrase repeated over and over."""
    for phrase_length in range(1, len(tokens) // LOOP_REPEATS + 1):
        loop_length = max(LOOP_REPEATS * phrase_length, LOOP_TOKENS)
        if loop_length > len(tokens):
            continue
        # The last `loop_length` tokens repeat one phrase if dropping their first or their last phrase gives the same.
        without_first_phrase = tokens[phrase_length - loop_length :]
        without_last_phrase = tokens[-loop_length:-phrase_length]
        if without_first_phrase == without_last_phrase:
            return True
    return False


def split_into_windows(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Split a stream of samples into windows of at most 30 s. Each split is at a quiet point, to keep words whole."""
    pending = np.zeros(0, np.float32)
    for chunk in rechunk(blocks, WINDOW_SAMPLES):
        pending = np.concatenate([pending, chunk])
        while len(pending) > WINDOW_SAMPLES:
            end = _find_quiet_point(pending[:WINDOW_SAMPLES])
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _find_quiet_point(window: Samples) -> int:
    """Return the index of the sample in the middle of the quietest 0.2 s within a full window's last 10 s."""
    search_start = len(window) - PAUSE_CANDIDATES * PAUSE_SAMPLES
    energies = np.square(window[search_start:]).reshape(PAUSE_CANDIDATES, -1).sum(axis=1)
    return search_start + int(energies.argmin()) * PAUSE_SAMPLES + PAUSE_SAMPLES // 2


def _is_clip_finished(windows: _ClipWindows) -> bool:
    """Return True if reading the clip failed, or if all its windows have been decoded to their end."""
    return isinstance(windows, BadInput) or all(window.is_finished for window in windows)


class Transcriber:
    """A loaded Whisper model. `language` is a language's code or name, or None to detect it in each window."""

    def __init__(self, checkpoint: Checkpoint, language: str | None, device: str) -> None:
        """Load the tokenizer, the decoding rules, the VAD and Whisper. `warnings` gets any messages for the user."""
        from transformers import WhisperConfig, WhisperTokenizer

        with quiet_loading(checkpoint.model):
            folder = checkpoint.folder()
            config = WhisperConfig.from_pretrained(folder)
            self._tokenizer = WhisperTokenizer.from_pretrained(folder)
            generation_config = checkpoint.config | checkpoint.read_json("generation_config.json")
        is_multilingual = generation_config.get("is_multilingual", config.vocab_size >= MULTILINGUAL_VOCAB_SIZE)
        self._find_special_tokens(checkpoint.model, is_multilingual)
        if language:
            self._allow_only_language(checkpoint.model, language)
        self._suppressed_tokens = self._read_text_tokens(generation_config, "suppress_tokens")
        self._suppressed_first_tokens = self._read_text_tokens(generation_config, "begin_suppress_tokens")
        self._mel_bands = config.num_mel_bins
        self._max_tokens = config.max_target_positions
        self._vad = Vad()

        readers = {name: tensor.read for name, tensor in open_tensors(checkpoint.paths()).items()}

        def build(fused: bool) -> Whisper:
            """Build the network on our Triton kernels if `fused` is set, and otherwise in plain torch."""
            return Whisper(Weights(checkpoint.model, readers, device, tiled=False, fused=fused), config)

        self._model, self.warnings = build_fastest_with_one_copy(checkpoint.model, device, build, Whisper.trial_logits)

    def _find_special_tokens(self, model: str, is_multilingual: bool) -> None:
        """Look up the tokens that end a text and that form the prompt: start, then a language, then the task."""
        vocab = self._tokenizer.get_vocab()
        for name in ("<|endoftext|>", "<|startoftranscript|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"):
            if name not in vocab:
                raise AudiotokError(f"{model} has no tokenizer with {name}. Save its processor beside it.")
        self._end_token = vocab["<|endoftext|>"]
        self._start_token = vocab["<|startoftranscript|>"]
        if is_multilingual:
            # The language tokens, such as <|en|> for the code "en", lie between these two in the vocabulary.
            language_tokens = range(self._start_token + 1, vocab["<|translate|>"])
            self._language_by_token = {token: name[2:-2] for name, token in vocab.items() if token in language_tokens}
            self._task_tokens = [vocab["<|transcribe|>"], vocab["<|notimestamps|>"]]
        else:
            # An English-only model's prompt has no language and no task. <|notimestamps|> takes the language's place.
            self._language_by_token = {vocab["<|notimestamps|>"]: "en"}
            self._task_tokens = []

    def _allow_only_language(self, model: str, language: str) -> None:
        """Make `language` the only one that detection can choose. Raise AudiotokError if the model does not know it."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        wanted_code = TO_LANGUAGE_CODE.get(language, language)
        known_codes = sorted(self._language_by_token.values())
        if wanted_code not in known_codes:
            raise AudiotokError(f"{model} does not know the language '{language}' (it has: {', '.join(known_codes)}).")
        self._language_by_token = {
            token: code for token, code in self._language_by_token.items() if code == wanted_code
        }

    def _read_text_tokens(self, generation_config: dict[str, Any], key: str) -> list[int]:
        """Return the tokens listed under `key`, without the special tokens that come after the end token."""
        listed_tokens = generation_config.get(key) or []
        return [token for token in listed_tokens if token <= self._end_token]

    def transcribe(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Transcript | BadInput]:
        """Yield one result for each clip, in order: its transcript, or the error that decoding its audio raised.

        Each clip is a stream of blocks of mono samples at 16 kHz. This uses continuous batching: as soon as one window
        finishes, the next window takes its place in the batch.
        """
        pending_clips: deque[_ClipWindows] = deque()
        batch: list[_Window] = []
        for blocks in clips:
            windows: list[_Window] = []
            try:
                for samples in split_into_windows(blocks):
                    if not self._has_speech(samples):
                        continue
                    window = self._encode_window(samples)
                    windows.append(window)
                    batch.append(window)
                    # Once the batch is full, decode until a window finishes and frees its place.
                    while len(batch) == DECODER_BATCH_SIZE:
                        batch = self._decode_step(batch)
                pending_clips.append(windows)
            except BadInput as error:
                pending_clips.append(error)
            while pending_clips and _is_clip_finished(pending_clips[0]):
                yield self._clip_result(pending_clips.popleft())
        # All the clips have been read. Finish the windows that are still in the batch.
        while batch:
            batch = self._decode_step(batch)
        for clip_windows in pending_clips:
            yield self._clip_result(clip_windows)

    def _has_speech(self, samples: Samples) -> bool:
        """Return True if the VAD finds speech in a window.

        Whisper's own no-speech probability is of no use here: it transcribes noise as "you", and large-v3 does so with
        high confidence.
        """
        speech_frames = 0
        for _, probs in self._vad.speech_probs([samples]):
            speech_frames += int((probs >= MIN_SPEECH_PROB).sum())
        return speech_frames >= MIN_SPEECH_FRAMES

    @torch.inference_mode()
    @exact_float32()
    def _encode_window(self, samples: Samples) -> _Window:
        """Pad a window to 30 s and run Whisper's encoder on it, so that it is ready for decoding."""
        padded = np.pad(samples, (0, WINDOW_SAMPLES - len(samples)))
        with whisper_features([padded], self._mel_bands) as features:
            log_mel = torch.from_numpy(features.between(0, features.frames))
        kv_cache = self._model.encode(log_mel, len(samples) // WHISPER_HOP)
        return _Window(kv_cache, prompt=[self._start_token])

    @torch.inference_mode()
    @exact_float32()
    def _decode_step(self, batch: list[_Window]) -> list[_Window]:
        """Advance every window of the batch by one token, and return the windows that are still unfinished.

        The first step of a window detects its language. The next steps feed the rest of the prompt, and each later step
        generates a token. A window finishes with the end token, or when it loops.
        """
        caches = [window.kv_cache for window in batch if window.kv_cache is not None]
        input_tokens = []
        for window, cache in zip(batch, caches, strict=True):
            sequence = window.prompt + window.tokens
            input_tokens.append(sequence[cache.length])  # the first token that the decoder has not been given yet
        batch_logits = self._model.step(caches, input_tokens).cpu().numpy()

        for window, cache, logits in zip(batch, caches, batch_logits, strict=True):
            if window.language is None:
                self._choose_language(window, logits)
            elif cache.length >= len(window.prompt):  # Before that, the decoder is still being fed the prompt.
                token = self._choose_token(logits, is_first=not window.tokens)
                window.tokens.append(token)
                # A text that fills the decoder's whole context also counts as a loop.
                window.is_looping = cache.length == self._max_tokens or ends_in_loop(window.tokens)
                if window.is_looping or token == self._end_token:
                    window.kv_cache = None  # This marks the window as finished.
        return [window for window in batch if not window.is_finished]

    def _choose_language(self, window: _Window, logits: NDArray[np.float32]) -> None:
        """Set the window's language to the likeliest allowed one, and complete the window's prompt."""
        language_token = max(self._language_by_token, key=lambda token: logits[token])
        window.language = self._language_by_token[language_token]
        window.prompt = [self._start_token, language_token, *self._task_tokens]

    def _choose_token(self, logits: NDArray[np.float32], is_first: bool) -> int:
        """Return the likeliest text token or end token that is not suppressed. This overwrites `logits`."""
        logits[self._suppressed_tokens] = -np.inf
        if is_first:
            logits[self._suppressed_first_tokens] = -np.inf
        return int(logits[: self._end_token + 1].argmax())  # All later tokens are special tokens.

    def _clip_result(self, windows: _ClipWindows) -> Transcript | BadInput:
        """Join the texts of a clip's finished windows into its transcript. The first window decides the language.

        An error is returned unchanged. The clip is rejected if any window loops, or if the text has no letter or digit.
        """
        if isinstance(windows, BadInput):
            return windows
        if any(window.is_looping for window in windows):
            return Transcript("", windows[0].language, "transcript_loops")
        window_texts = []
        for window in windows:
            text_tokens = window.tokens[:-1]  # without the end token
            window_text = self._tokenizer.decode(text_tokens, clean_up_tokenization_spaces=False).strip()
            if window_text:
                window_texts.append(window_text)
        text = " ".join(window_texts)
        if not any(char.isalnum() for char in text):
            return Transcript("", None, "no_speech")
        return Transcript(text, windows[0].language, None)
