"""A language model's text tokenizer, extended with tokens for audio.

The `lm` export needs two kinds of ids besides text. Markers are special ids that show where the text or the audio
starts or ends. Codes are the ids of the codec's tokens. A `Template` lists both. They are reserved: a caption that
happens to contain the spelling of such a token must still be encoded as ordinary text.

A token's spelling is the string that stands for it, such as "<|audio_start|>". An added token is one that was put on
top of the tokenizer's trained vocabulary. A custom token is an added token spelled <custom_token_N>. There are three
tokenizers here:

- `_tokenizer` is the model's own, from transformers. Tokens are added to it, and it is the one that is saved.
- `_full_tokenizer` is a copy that recognizes the spellings of markers and codes in a string.
- `_text_tokenizer` is a copy that encodes those spellings as ordinary text.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.transformers_loading import quiet_loading
from audiotok.outputs.exports.lm.template import Template

MAX_VOCABULARY_SIZE = 1 << 21
_CUSTOM_TOKEN = re.compile(r"<custom_token_\d+>")  # the spelling of the tokens that are added, as in Orpheus
_ZERO_WIDTH_SPACE = "\u200b"


class Vocabulary:
    """A text tokenizer to which a template's markers and codes are added. Call `take` before encoding or saving."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Load the tokenizer from a model's files. Raise if it is not a fast tokenizer, which is needed to copy it."""
        from transformers import AutoTokenizer

        self.name = checkpoint.model
        self.digest = checkpoint.digest
        self.commit = checkpoint.commit
        with quiet_loading(self.name):
            self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder(), trust_remote_code=False)
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise AudiotokError(f"{self.name} has no tokenizer.json, nor files from which transformers makes one.")
        self.own_size = len(self)  # the size before any token is added

    def __len__(self) -> int:
        """Return the largest id plus one."""
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def ids_of(self, markers: Sequence[int | str]) -> list[int]:
        """Return the id of each marker, which is given as an id or as a spelling. A new spelling is added first."""
        self._add_tokens([marker for marker in markers if isinstance(marker, str)])
        return [
            self._tokenizer.convert_tokens_to_ids(marker) if isinstance(marker, str) else marker for marker in markers
        ]

    def first_code_id(self, markers: Sequence[int], code_count: int) -> int:
        """Choose the id at which the codes start, which is normally after the vocabulary and all markers.

        A tokenizer that an earlier export saved has exactly `code_count` custom tokens right after the markers. Those
        are used again, so that the ids stay the same.
        """
        after_markers = max(markers) + 1
        spelling_by_id = {token_id: spelling for spelling, token_id in self._tokenizer.get_added_vocab().items()}

        def is_custom_token(token_id: int) -> bool:
            return bool(_CUSTOM_TOKEN.fullmatch(spelling_by_id.get(token_id, "")))

        after_codes = after_markers + code_count
        all_are_custom_tokens = all(is_custom_token(token_id) for token_id in range(after_markers, after_codes))
        if all_are_custom_tokens and not is_custom_token(after_codes):
            return after_markers
        return max(len(self), after_markers)

    def _add_tokens(self, spellings: Sequence[str]) -> None:
        """Add a token for each spelling that the vocabulary does not have yet."""
        from tokenizers import AddedToken

        id_by_spelling = self._tokenizer.get_vocab()
        new_tokens = [
            AddedToken(spelling, normalized=False) for spelling in spellings if spelling not in id_by_spelling
        ]
        self._tokenizer.add_tokens(new_tokens)

    def take(self, template: Template) -> None:
        """Add a token for every id that the template uses, and build the two tokenizers that encode text.

        The full tokenizer recognizes markers and codes in a string, as a trainer's does. The text tokenizer treats
        their spellings as ordinary text.
        """
        from tokenizers import Tokenizer

        size = max(*template.markers, template.codes[-1]) + 1
        if size > MAX_VOCABULARY_SIZE:
            raise AudiotokError(
                f"The lm export would have ids up to {size - 1:,}; the limit is {MAX_VOCABULARY_SIZE:,}."
            )
        self._grow_to(size)

        self._full_tokenizer = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        self._full_tokenizer.no_truncation()
        self._full_tokenizer.no_padding()
        added_tokens = self._full_tokenizer.get_added_tokens_decoder()  # {id: AddedToken}
        self._check_codes_are_not_text(template, added_tokens)

        control_ids = _find_control_ids(template, added_tokens, size)
        added_markers = {marker for marker in template.markers if marker in added_tokens}
        # Ordinary text may be encoded as the unknown token, so that one is not reserved.
        self._reserved_ids = (control_ids - {self._tokenizer.unk_token_id}) | added_markers
        self._text_tokenizer = _copy_without_matching(self._full_tokenizer, control_ids)

    def _grow_to(self, size: int) -> None:
        """Add tokens spelled <custom_token_N> until the vocabulary has at least `size` ids."""
        id_by_spelling = self._tokenizer.get_vocab()
        missing_count = size - len(self)
        number = len(self) - self.own_size  # N counts all tokens that were added here, including markers.
        new_spellings: list[str] = []
        while len(new_spellings) < missing_count:
            spelling = f"<custom_token_{number}>"
            if spelling not in id_by_spelling:
                new_spellings.append(spelling)
            number += 1
        self._add_tokens(new_spellings)

    def _check_codes_are_not_text(self, template: Template, added_tokens: dict[int, Any]) -> None:
        """Raise if the id of an audio code belongs to the tokenizer's ordinary vocabulary."""
        for token_id in template.codes:
            if token_id not in added_tokens:
                raise AudiotokError(
                    f"{self.name} does not fit the lm export: the id {token_id}, which is to be audio, is its text "
                    f"{self._full_tokenizer.id_to_token(token_id)!r}. Name the model's own tokenizer."
                )

    def encode(self, text: str) -> list[int]:
        """Return the ids of a user's text, with the special tokens that the tokenizer adds, such as BOS.

        The spelling of a marker or a code in the text is encoded as ordinary text.
        """
        escaped_text = self._escape_reserved(self._text_tokenizer, text)
        return list(self._text_tokenizer.encode(escaped_text).ids)

    def _escape_reserved(self, tokenizer: Any, text: str) -> str:
        """Insert a zero-width space into each part of the text that `tokenizer` would encode as a reserved id.

        The invisible space breaks up the spelling, so that the tokenizer no longer recognizes it as one token.
        """
        encoding = tokenizer.encode(text, add_special_tokens=False)
        reserved_token_starts = {
            start
            for token_id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True)
            if token_id in self._reserved_ids
        }
        for start in sorted(reserved_token_starts, reverse=True):  # Going backwards keeps the earlier offsets valid.
            # The space goes after the token's first visible character.
            text = text[:start] + re.sub(r"(\S)", rf"\1{_ZERO_WIDTH_SPACE}", text[start:], count=1)
        return text

    def spell(self, ids: Sequence[int]) -> str:
        """Return the spellings of these ids, joined with nothing between them."""
        return "".join(str(self._full_tokenizer.id_to_token(token_id)) for token_id in ids)

    def spell_prompt(self, template: Template, text: str) -> tuple[str, int] | None:
        """Return the prompt for this text, markers included, as a string, and the number of ids that it encodes to.

        Return None if no string was found that encodes to exactly the prompt's ids.
        """
        text = self._escape_reserved(self._full_tokenizer, text)
        encoding = self._text_tokenizer.encode(text)
        prompt_ids = template.prompt(encoding.ids)

        # The mask is 0 for the text's own ids, and 1 for the special tokens that the tokenizer puts around them.
        mask = encoding.special_tokens_mask
        text_start = mask.index(0) if 0 in mask else len(mask)
        text_end = text_start + mask.count(0)
        prefix = self.spell([*template.before_text, *encoding.ids[:text_start]])
        suffix = self.spell([*encoding.ids[text_end:], *template.before_audio])

        # Some tokenizers add a space at the start of a string but not after a marker, so it may have to be written.
        for space in ("", " "):
            candidate = prefix + space + text + suffix
            if self.encodes_to(candidate, prompt_ids):
                return candidate, len(prompt_ids)
        return None

    def encodes_to(self, spelled: str, ids: Sequence[int]) -> bool:
        """Return True if the string, in which markers and codes are recognized, encodes to exactly these ids."""
        return bool(self._full_tokenizer.encode(spelled, add_special_tokens=False).ids == list(ids))

    def save(self, folder: Path, last_id: int | None = None) -> None:
        """Save the extended tokenizer in a folder.

        Pass `last_id`, the final id of every row, for a trainer that encodes whole rows itself. The saved tokenizer
        then adds no special tokens, and has that id as its end-of-sequence token.
        """
        from tokenizers import Tokenizer, processors
        from transformers import PreTrainedTokenizerFast

        tokenizer = self._tokenizer
        if last_id is not None:
            backend = Tokenizer.from_str(self._full_tokenizer.to_str())
            backend.post_processor = processors.Sequence([])
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=backend,
                bos_token=tokenizer.bos_token,
                eos_token=self.spell([last_id]),
                pad_token=tokenizer.pad_token or tokenizer.eos_token,
            )
        tokenizer.save_pretrained(folder)
        _rewrite_config_for_transformers_4(folder / "tokenizer_config.json", tokenizer.model_input_names)


def _find_control_ids(template: Template, added_tokens: dict[int, Any], size: int) -> set[int]:
    """Return the ids of the added tokens that control the model, as opposed to added words of ordinary text.

    Those are the special tokens, and all added tokens from the template's first non-special id up to `size`. Tokens
    that lie between the markers and the codes, such as padding, belong to the model too.
    """
    non_special_ids = [
        token_id
        for token_id in (*template.markers, template.base)
        if token_id in added_tokens and not added_tokens[token_id].special
    ]
    first_control_id = min(non_special_ids, default=size)
    return {
        token_id for token_id, token in added_tokens.items() if token.special or first_control_id <= token_id < size
    }


def _copy_without_matching(tokenizer: Any, control_ids: set[int]) -> Any:
    """Return a copy of a tokenizer that encodes the spellings of these added tokens as ordinary text."""
    from tokenizers import Tokenizer

    config = json.loads(tokenizer.to_str())
    for token in config["added_tokens"]:
        if token["id"] in control_ids:
            token["special"] = True  # Only special tokens can be excluded from matching, as is done below.
    copy = Tokenizer.from_str(json.dumps(config))
    copy.encode_special_tokens = True  # Despite its name, this stops special tokens from being matched in the text.
    return copy


def _rewrite_config_for_transformers_4(path: Path, input_names: Sequence[str]) -> None:
    """Rewrite a saved tokenizer_config.json with the keys that transformers 4 expects.

    Many trainers require that version, and transformers 5 reads these keys too.
    """
    config = json.loads(path.read_bytes())
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # This class loads tokenizer.json without changing it.
    config["model_input_names"] = list(input_names)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, ensure_ascii=False, indent=2, sort_keys=True) + "\n", "utf-8")
