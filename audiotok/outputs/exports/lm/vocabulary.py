"""A model's text tokenizer, with whatever markers and codes it lacked, and users' text kept apart from those."""

import json
import re
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.transformers_loading import quiet_loading
from audiotok.outputs.exports.lm.template import Template

MAX_VOCABULARY_SIZE = 1 << 21
_CODE = re.compile(r"<custom_token_\d+>")
_BREAK = "\u200b"  # a space of no width


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        self.name, self.digest, self.commit = checkpoint.model, checkpoint.digest, checkpoint.commit
        with quiet_loading(self.name):
            self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder(), trust_remote_code=False)
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise AudiotokError(f"{self.name} has no tokenizer.json, nor files from which transformers makes one.")
        self.own_size = len(self)

    def __len__(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def ids_of(self, markers: Sequence[int | str]) -> list[int]:
        """One that is spelled out is added if it is new."""
        self._add([it for it in markers if isinstance(it, str)])
        return [self._tokenizer.convert_tokens_to_ids(it) if isinstance(it, str) else it for it in markers]

    def base_after(self, markers: Sequence[int], code_count: int) -> int:
        """Return the id of the first code. A tokenizer that this export wrote earlier has its codes already."""
        first = max(markers) + 1
        spellings = {index: spelling for spelling, index in self._tokenizer.get_added_vocab().items()}
        is_code = [bool(_CODE.fullmatch(spellings.get(first + offset, ""))) for offset in range(code_count + 1)]
        return first if all(is_code[:-1]) and not is_code[-1] else max(len(self), first)

    def _add(self, spellings: Sequence[str]) -> None:
        from tokenizers import AddedToken

        known = self._tokenizer.get_vocab()
        self._tokenizer.add_tokens([AddedToken(it, normalized=False) for it in spellings if it not in known])

    def take(self, template: Template) -> None:
        """Give every id of the template a token, and make ready to encode text."""
        from tokenizers import Tokenizer

        if (size := max(*template.markers, template.codes[-1]) + 1) > MAX_VOCABULARY_SIZE:
            raise AudiotokError(
                f"The lm export would have ids up to {size - 1:,}; the limit is {MAX_VOCABULARY_SIZE:,}."
            )
        known = self._tokenizer.get_vocab()
        spellings = (f"<custom_token_{number}>" for number in count(len(self) - self.own_size))  # as Orpheus has them
        self._add(list(islice((spelling for spelling in spellings if spelling not in known), max(size - len(self), 0))))
        self._whole = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        self._whole.no_truncation()
        self._whole.no_padding()
        added = self._whole.get_added_tokens_decoder()
        if (word := next((it for it in template.codes if it not in added), None)) is not None:
            raise AudiotokError(
                f"{self.name} does not fit the lm export: the id {word}, which is to be audio, is its text "
                f"{self._whole.id_to_token(word)!r}. Name the model's own tokenizer."
            )
        # What lies among the markers and codes is the model's too, such as its padding. An added word is the user's.
        own = [it for it in (*template.markers, template.base) if it in added and not added[it].special]
        reserved = {at for at, it in added.items() if it.special or min(own, default=size) <= at < size}
        self._reserved = reserved - {self._tokenizer.unk_token_id} | {it for it in template.markers if it in added}
        described = json.loads(self._whole.to_str())
        for token in described["added_tokens"]:
            token["special"] |= token["id"] in reserved
        self._text = Tokenizer.from_str(json.dumps(described))
        self._text.encode_special_tokens = True

    def encode(self, text: str) -> list[int]:
        """With the tokenizer's own special tokens around it. What it spells of a marker stays text."""
        return list(self._text.encode(self._apart(self._text, text)).ids)

    def _apart(self, tokenizer: Any, text: str) -> str:
        """Break up whatever this tokenizer would still take for a marker."""
        found = tokenizer.encode(text, add_special_tokens=False)
        starts = [start for at, (start, _) in zip(found.ids, found.offsets, strict=True) if at in self._reserved]
        for start in sorted(set(starts), reverse=True):
            text = text[:start] + re.sub(r"(\S)", rf"\1{_BREAK}", text[start:], count=1)
        return text

    def spell(self, ids: Sequence[int]) -> str:
        return "".join(str(self._whole.id_to_token(it)) for it in ids)

    def spell_prompt(self, template: Template, text: str) -> tuple[str, int] | None:
        """A string that encodes to the prompt's very ids, if there is one; and their count."""
        encoded = self._text.encode(text := self._apart(self._whole, text))
        ids, is_own = template.prompt(encoded.ids), encoded.special_tokens_mask
        first = is_own.index(0) if 0 in is_own else len(is_own)
        lead = self.spell([*template.before_text, *encoded.ids[:first]])
        rest = self.spell([*encoded.ids[first + is_own.count(0) :], *template.before_audio])
        each = (lead + space + text + rest for space in ("", " "))  # some put a space before the very start alone
        return next(((it, len(ids)) for it in each if self.encodes_to(it, ids)), None)

    def encodes_to(self, spelled: str, ids: Sequence[int]) -> bool:
        return bool(self._whole.encode(spelled, add_special_tokens=False).ids == list(ids))

    def save(self, folder: Path, last_id: int | None = None) -> None:
        """With `last_id`, for a trainer that encodes whole rows itself: it adds no token, and that one is its end."""
        from tokenizers import Tokenizer, processors
        from transformers import PreTrainedTokenizerFast

        tokenizer = self._tokenizer
        if last_id is not None:
            bare = Tokenizer.from_str(self._whole.to_str())
            bare.post_processor = processors.Sequence([])
            ends = {"eos_token": self.spell([last_id]), "pad_token": tokenizer.pad_token or tokenizer.eos_token}
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=bare, bos_token=tokenizer.bos_token, **ends)
        tokenizer.save_pretrained(folder)
        _suit_transformers_4(folder / "tokenizer_config.json", tokenizer.model_input_names)


def _suit_transformers_4(path: Path, input_names: Sequence[str]) -> None:
    """Rewrite a saved tokenizer's config in the terms of transformers 4, which many trainers pin. 5 reads them too."""
    config = json.loads(path.read_bytes())
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is
    config["model_input_names"] = list(input_names)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(json.dumps(config, ensure_ascii=False, indent=2, sort_keys=True) + "\n", "utf-8")
