"""Choose Whisper's likeliest tokens on the model's own device, so that the host need not wait for each of them.

A *window* is up to 30 s of audio. Each window that is being decoded has a *slot*, which is its row in the table of
tokens. That row starts with the window's prompt, and each step fills in the next token. Nothing here notices that a
text has ended: the caller reads the table now and then, and stops a window that is past its end.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from audiotok.models.networks.transfers import copy_to_device, start_copy_to_host
from audiotok.models.networks.whisper import KVCache, Whisper
from audiotok.models.networks.whisper_pack import LogMel
from audiotok.models.speech.whisper_vocabulary import LANGUAGE_POSITION, WhisperVocabulary

_UNCHOSEN = -1
# A GPU's softmax sums a row in an order that depends on the row's address, so all rows get the same alignment.
_ROW_ALIGNMENT = 64
# These are the kinds of token that a step can choose.
_LANGUAGE, _FIRST_OF_TEXT, _LATER_IN_TEXT = range(3)

# A function that waits for a copy of the tables, and returns the tokens and their probabilities, each [slots, tokens].
PendingTables = Callable[[], tuple[NDArray[np.int64], NDArray[np.float32]]]


class GreedySearch:
    """The tokens of a batch of windows. On a GPU, each method only queues its work."""

    def __init__(
        self, model: Whisper, vocabulary: WhisperVocabulary, heads: Sequence[tuple[int, int]], exact: bool
    ) -> None:
        """`heads` lists the (layer, head) pairs whose attention follows the speech. `exact` keeps all the padding."""
        self.slot_count = model.batch_size
        self.max_tokens = model.max_tokens
        self._model = model
        self._vocabulary = vocabulary
        self._heads = heads
        self._exact = exact
        self._tokens = torch.zeros(self.slot_count, self.max_tokens + 1, dtype=torch.long, device=model.device)
        self._probs = torch.zeros(self._tokens.shape, device=model.device)

        # For each kind of token, these are 0 for the candidates and minus infinity for all other tokens.
        width = model.vocabulary_size + -model.vocabulary_size % _ROW_ALIGNMENT
        choice_bias = torch.full((3, width), -torch.inf)
        choice_bias[_LANGUAGE, list(vocabulary.token_by_language.values())] = 0
        choice_bias[_FIRST_OF_TEXT:, : vocabulary.end_token + 1] = 0  # Tokens after the end token are special.
        choice_bias[_FIRST_OF_TEXT:, vocabulary.suppressed_tokens] = -torch.inf
        choice_bias[_FIRST_OF_TEXT, vocabulary.suppressed_first_tokens] = -torch.inf
        softmax_bias = choice_bias.clone()
        softmax_bias[_LANGUAGE, : model.vocabulary_size] = 0  # A language's probability is that among all tokens.
        self._choice_bias = choice_bias.to(model.device)
        self._softmax_bias = softmax_bias.to(model.device)

    def start(self, windows: Sequence[LogMel], languages: Sequence[str | None], slots: Sequence[int]) -> list[KVCache]:
        """Encode some windows, and write their prompts to their slots. A language that is None will be detected."""
        rows = np.full((len(slots), self.max_tokens + 1), _UNCHOSEN)
        any_language = next(iter(self._vocabulary.token_by_language))
        for row, language in zip(rows, languages, strict=True):
            row[: self._vocabulary.prompt_length] = self._vocabulary.prompt(language or any_language)
            if language is None:
                row[LANGUAGE_POSITION] = _UNCHOSEN
        device = self._model.device
        self._tokens[copy_to_device(np.array(slots), device)] = copy_to_device(rows, device)
        return self._model.encode_many(windows, slots, self._exact)

    def advance(self, caches: Sequence[KVCache]) -> None:
        """Give the decoder each window's last token, and choose the next one unless the prompt has it already."""
        host_slots, lengths = np.array([(cache.slot, cache.length) for cache in caches]).T
        host_kinds = np.full(len(caches), _LATER_IN_TEXT)
        host_kinds[lengths + 1 == self._vocabulary.prompt_length] = _FIRST_OF_TEXT
        host_kinds[lengths + 1 == LANGUAGE_POSITION] = _LANGUAGE
        host_cells = host_slots * self._tokens.shape[1] + lengths  # each window's last token in the flattened table
        host_indices = np.stack([host_cells, host_cells + 1, host_kinds])
        last_cells, next_cells, kinds = copy_to_device(host_indices, self._model.device)
        tokens = self._tokens.view(-1)

        logits = self._model.step(caches, tokens[last_cells])
        logits = functional.pad(logits, (0, self._choice_bias.shape[1] - logits.shape[1]))
        likeliest = (logits + self._choice_bias[kinds]).argmax(dim=1)
        prompted = tokens[next_cells]
        chosen = torch.where(prompted == _UNCHOSEN, likeliest, prompted)
        # The softmax always has the same number of rows, since that may decide the order of its sums.
        scores = functional.pad(logits + self._softmax_bias[kinds], (0, 0, 0, self.slot_count - len(caches)))
        probs = scores.softmax(dim=1)[: len(caches)].gather(1, chosen[:, None])
        tokens.index_copy_(0, next_cells, chosen)
        self._probs.view(-1).index_copy_(0, next_cells, probs[:, 0])

    def start_reading(self) -> PendingTables:
        """Start to copy the tables, as they are after the steps so far, to the host."""
        wait_for_tokens = start_copy_to_host(self._tokens.clone())
        wait_for_probs = start_copy_to_host(self._probs.clone())
        return lambda: (wait_for_tokens(), wait_for_probs())

    def start_reading_attention(
        self, cache: KVCache, audio_frames: int, end_index: int
    ) -> Callable[[], NDArray[np.float32]]:
        """Start to copy a text's attention to the audio, as a mean over the heads: [1, tokens + 1, positions].

        `end_index` is the place of the end token in the window's row.
        """
        # The query of each token chooses the next token, so the text's first token belongs to the prompt's last query.
        queries = slice(self._vocabulary.prompt_length - 1, end_index)
        scores = self._model.attention_scores(cache, self._heads, audio_frames, queries)
        return start_copy_to_host(scores.softmax(dim=-1).mean(dim=0, keepdim=True))
