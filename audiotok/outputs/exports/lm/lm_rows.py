"""Build the rows of the `lm` export, and write them to Parquet files.

A row is a prompt (text between markers) and its completion (audio, and the end markers). There is either a row of ids
for each caption of each clip, or a row of strings for each preference pair. Rows are built in two passes. The first
pass plans each row, with only the location of its codec tokens in the store. The second pass reads the tokens, and runs
only for files that have changed.

Ids are entries of the language model's vocabulary, and markers are the ids that show where the text or the audio starts
or ends. To spell ids is to write them as a string that the tokenizer encodes back to the same ids. A preference pair
has a rejected clip and a chosen clip. A version is one immutable snapshot of a dataset. The store is the folder that
keeps a dataset's versions and arrays.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io.database import open_database
from audiotok.outputs.exports.lm.template import Template
from audiotok.outputs.exports.lm.vocabulary import Vocabulary
from audiotok.outputs.exports.token_export import SIDES, read_pairs_with_tokens
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

IGNORE_INDEX = -100  # PyTorch's cross-entropy loss skips labels with this value.
ROW_GROUP_ROWS = 200  # the number of rows in each row group of a Parquet file

_ID_LIST = pa.list_(pa.int32())
_PLACEHOLDER = re.compile(r"\{text\}|\{speaker\}|\{speaker_lower\}")


class LmRow(NamedTuple):
    """A planned row, whose audio has not been read yet."""

    split: str
    prompt: Any  # for a clip, its id and the prompt's ids; for a pair, the prompt as a string
    prompt_length: int  # in ids
    token_locations: list[dict[str, Any]]  # one for a clip; for a pair, the rejected clip's and then the chosen clip's


@dataclass
class LmRowBuilder(ABC):
    """The base class that plans, counts and writes rows. A subclass defines the rows for clips or for pairs."""

    schema: ClassVar[pa.Schema]

    version: Version
    codec: str  # the name of the stage whose tokens are exported
    vocabulary: Vocabulary
    template: Template
    speaker_format: str  # the text of a clip that has a speaker, such as "{speaker}: {text}"
    max_length: int | None  # in ids
    mask_prompt: bool  # If True, only the completion counts in the loss.

    # `plan_rows` fills these in.
    row_counts: Counter[str] = field(default_factory=Counter)  # by split
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    # This counts the clips or pairs that have text, under True if they have a speaker, and otherwise under False.
    counts_by_has_speaker: Counter[bool] = field(default_factory=Counter)

    @abstractmethod
    def _candidate_rows(self) -> Iterator[LmRow]:
        """Yield every row, whatever its length."""

    @abstractmethod
    def _cells(self, prompt: Any, completions: list[list[int]]) -> tuple[Any, ...]:
        """Return a row's values in the order of `schema`. `completions` has the ids for each of its token locations."""

    def plan_rows(self, split_names: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        """Yield (its split's exported name, (prompt, token locations)) for each row that fits in `max_length`.

        `write_file` takes the second item. `split_names` maps each split to its exported name. The rows are counted in
        `row_counts` and `left_out` as they are yielded or skipped.
        """
        array_reader = ArrayReader(self.version)
        for row in self._candidate_rows():
            if self._is_too_long(array_reader, row):
                self.left_out["over max_length"] += 1
            else:
                self.row_counts[row.split] += 1
                yield split_names[row.split], (row.prompt, row.token_locations)

    def _is_too_long(self, array_reader: ArrayReader, row: LmRow) -> bool:
        """Return True if the prompt and the row's longest completion together have more than `max_length` ids."""
        if not self.max_length:
            return False
        completions = self._read_completions(array_reader, row.token_locations)
        return row.prompt_length + max(len(ids) for ids in completions) > self.max_length

    def write_file(self, path: Path, rows: Iterator[Any]) -> None:
        """Write one Parquet file. Each of the `rows` is a prompt and its token locations, from `plan_rows`."""
        array_reader = ArrayReader(self.version)
        with path.open("wb") as file, pq.ParquetWriter(file, self.schema, compression="zstd") as writer:
            while planned_rows := list(islice(rows, ROW_GROUP_ROWS)):
                row_group = [
                    self._cells(prompt, self._read_completions(array_reader, token_locations))
                    for prompt, token_locations in planned_rows
                ]
                columns = list(zip(*row_group, strict=True))  # This transposes the rows into columns.
                writer.write_table(pa.table(columns, self.schema))

    def _read_completions(self, array_reader: ArrayReader, token_locations: list[dict[str, Any]]) -> list[list[int]]:
        """Read the codec tokens at each location in the store, and convert them to the model's ids."""
        return [
            self.template.completion(array_reader.at(self.codec, location, "tokens")) for location in token_locations
        ]

    def _with_speaker(self, text: str, speaker: str | None) -> str:
        """Return the text in `speaker_format`, or unchanged if there is no speaker."""
        if not speaker:
            return text
        text_by_placeholder = {"{text}": text, "{speaker}": speaker, "{speaker_lower}": speaker.lower()}
        # One pass replaces all placeholders, so a caption that itself contains "{speaker}" is left alone.
        return _PLACEHOLDER.sub(lambda match: text_by_placeholder[match[0]], self.speaker_format)


class ClipRowBuilder(LmRowBuilder):
    """The builder of rows for supervised training, with one row of ids for each caption of each clip."""

    schema = pa.schema(
        {"id": pa.string(), "input_ids": _ID_LIST, "labels": _ID_LIST, "attention_mask": pa.list_(pa.int8())}
    )

    def _candidate_rows(self) -> Iterator[LmRow]:
        """Yield a row for each caption of each clip, and count the clips that have no caption in `left_out`."""
        location_column = f"{self.codec}_at"  # This column says where each clip's tokens are stored.
        for clip in self.version.rows("clips", ["id", "split", "captions", "speaker", location_column]):
            if not clip["captions"]:
                self.left_out["with no caption"] += 1
                continue
            self.counts_by_has_speaker[bool(clip["speaker"])] += 1
            for caption in clip["captions"]:
                text_ids = self.vocabulary.encode(self._with_speaker(caption, clip["speaker"]))
                prompt_ids = self.template.prompt(text_ids)
                yield LmRow(clip["split"], (clip["id"], prompt_ids), len(prompt_ids), [clip[location_column]])

    def _cells(self, prompt: Any, completions: list[list[int]]) -> tuple[Any, ...]:
        """Return a row's id, input_ids, labels and attention_mask. `prompt` is (the clip's id, the prompt's ids)."""
        clip_id, prompt_ids = prompt
        [completion_ids] = completions
        input_ids = prompt_ids + completion_ids
        prompt_labels = [IGNORE_INDEX] * len(prompt_ids) if self.mask_prompt else prompt_ids
        labels = prompt_labels + completion_ids
        attention_mask = [1] * len(input_ids)
        return clip_id, input_ids, labels, attention_mask


class PairRowBuilder(LmRowBuilder):
    """The builder of rows for TRL's DPOTrainer, with one row of strings for each preference pair."""

    schema = pa.schema({"prompt": pa.string(), "chosen": pa.string(), "rejected": pa.string()})

    def _candidate_rows(self) -> Iterator[LmRow]:
        """Yield a row for each pair. A pair whose prompt cannot be spelled is skipped, and counted in `left_out`."""
        pairs = read_pairs_with_tokens(self.version, self.codec)
        for pair, speaker in zip(pairs, _speakers_of_pairs(self.version), strict=True):
            self.counts_by_has_speaker[bool(speaker)] += 1
            text = self._with_speaker(pair["chosen"]["prompt"], speaker)
            spelled = self.vocabulary.spell_prompt(self.template, text)
            if spelled is None:
                self.left_out["whose prompt does not encode back to its ids"] += 1
                continue
            prompt, prompt_length = spelled
            token_locations = [pair[side]["at"] for side in SIDES]  # the rejected clip's, and then the chosen clip's
            yield LmRow(pair["split"], prompt, prompt_length, token_locations)

    def _cells(self, prompt: Any, completions: list[list[int]]) -> tuple[Any, ...]:
        """Return a row's prompt, chosen and rejected strings. `completions` has the rejected clip's ids first."""
        rejected_ids, chosen_ids = completions
        return prompt, self.vocabulary.spell(chosen_ids), self.vocabulary.spell(rejected_ids)


def _speakers_of_pairs(version: Version) -> Iterator[str | None]:
    """Yield the speaker of each pair's chosen audio, or None if that audio is not also a clip with a speaker.

    Pairs have no speaker column, so they are joined to the clips by `content`, which is a hash of the audio.
    """
    # Several clips may have the same audio, so `min` picks one of their speakers. The result has one row for each pair.
    query = """
        SELECT min(speaker)
        FROM chosen LEFT JOIN clips USING (content)
        GROUP BY pair_index
        ORDER BY pair_index
    """
    with open_database() as db:
        db.load_file("clips", version.table("clips"), ["content", "speaker"])
        contents = (pair["chosen"]["content"] for pair in version.rows("pairs", ["chosen.content"]))
        db.load_rows("chosen", pa.schema({"pair_index": pa.int64(), "content": pa.string()}), enumerate(contents))
        for (speaker,) in db.stream(query):
            yield speaker
