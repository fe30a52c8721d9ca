"""Whisper's tokens: the special ones that form a prompt, and the text ones that spell words.

A prompt is the start token, then a language's token such as <|en|>, and then the tokens that name the task.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.speech.whisper_config import is_multilingual, read_generation_config
from audiotok.models.transformers_loading import quiet_loading

LANGUAGE_POSITION = 1  # in a prompt, after the start token
_REQUIRED_TOKENS = ("<|endoftext|>", "<|startoftranscript|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>")
_INCOMPLETE_CHARACTER = "\ufffd"  # A token may end in the middle of a character's bytes, which then decode to this.
_CACHED_RUNS = 1 << 16
_UNSPACED_LANGUAGES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})


class WordTokens(NamedTuple):
    """One word of a text, and which of the text's tokens spell it."""

    text: str  # with its punctuation, and with the space before it if there is one
    token_indices: list[int]  # without the tokens that are only punctuation, unless the word has no others


class WhisperVocabulary:
    """The tokenizer of one Whisper model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import WhisperTokenizer

        with quiet_loading(checkpoint.model):
            self._tokenizer = WhisperTokenizer.from_pretrained(checkpoint.folder())
        vocab = self._tokenizer.get_vocab()
        for name in _REQUIRED_TOKENS:
            if name not in vocab:
                raise AudiotokError(f"{checkpoint.model} has no tokenizer with {name}. Save its processor beside it.")
        self.end_token: int = vocab["<|endoftext|>"]  # All later tokens are special, and all earlier ones are text.
        self.start_token: int = vocab["<|startoftranscript|>"]

        generation_config = read_generation_config(checkpoint)
        if is_multilingual(generation_config):
            # The language tokens lie between these two in the vocabulary.
            language_tokens = range(self.start_token + 1, vocab["<|translate|>"])
            self.token_by_language = {name[2:-2]: token for name, token in vocab.items() if token in language_tokens}
            self._task_tokens = [vocab["<|transcribe|>"], vocab["<|notimestamps|>"]]
        else:
            # An English-only model's prompt has no language and no task. <|notimestamps|> takes the language's place.
            self.token_by_language = {"en": vocab["<|notimestamps|>"]}
            self._task_tokens = []
        self.language_by_token = {token: code for code, token in self.token_by_language.items()}
        self.prompt_length = LANGUAGE_POSITION + 1 + len(self._task_tokens)
        # Splitting a text into words decodes each token by itself, and the tokenizer is slow to call.
        self._decode_run = lru_cache(_CACHED_RUNS)(self.decode)

        self.suppressed_tokens = self._without_special_tokens(generation_config.get("suppress_tokens"))
        self.suppressed_first_tokens = self._without_special_tokens(generation_config.get("begin_suppress_tokens"))

    def _without_special_tokens(self, tokens: Sequence[int] | None) -> list[int]:
        return [token for token in tokens or [] if token <= self.end_token]

    def prompt(self, language: str) -> list[int]:
        """Return the tokens that ask for a transcript in a language, which is a key of `token_by_language`."""
        return [self.start_token, self.token_by_language[language], *self._task_tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        return text

    def split_into_words(self, tokens: Sequence[int], language: str) -> list[WordTokens]:
        """Group a text's tokens into words. In a language without spaces, each token with a letter starts a word."""
        words: list[WordTokens] = []
        word_has_letters = False
        for text, indices in self._whole_characters(tokens):
            has_letters = any(unicodedata.category(char)[0] in "LNM" for char in text)
            starts_unspaced_word = language in _UNSPACED_LANGUAGES and has_letters and word_has_letters
            if not words or text[:1].isspace() or starts_unspaced_word:
                words.append(WordTokens(text, indices))
                word_has_letters = has_letters
                continue
            word = words[-1]
            if has_letters:
                earlier_indices = word.token_indices if word_has_letters else []
                words[-1] = WordTokens(word.text + text, earlier_indices + indices)
                word_has_letters = True
            else:
                words[-1] = WordTokens(word.text + text, word.token_indices)
        return words

    def _whole_characters(self, tokens: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
        """Yield (text, token indices) for the shortest runs of tokens that decode to whole characters."""
        first = 0
        for end in range(1, len(tokens) + 1):
            text = self._decode_run(tuple(tokens[first:end]))
            if not text.endswith(_INCOMPLETE_CHARACTER) or end == len(tokens):
                yield text, list(range(first, end))
                first = end
