"""The `lm` export: a row for each clip and caption, or for each pair."""

import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cached
from pydantic import Field, NonNegativeInt, PositiveInt, Strict, model_validator

from audiotok.errors import AudiotokError
from audiotok.io.database import open_database
from audiotok.models.checkpoints import Checkpoint, ModelPins, find_tokenizer
from audiotok.outputs.exports.base import StageDescriptions, with_warnings
from audiotok.outputs.exports.dataset_card import renaming_warning, unique_hf_split_names, write_parquet_card
from audiotok.outputs.exports.lm.template import PRESETS, Repeats, Template
from audiotok.outputs.exports.lm.vocabulary import Vocabulary
from audiotok.outputs.exports.numbered_parts import write_parts
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.outputs.exports.token_export import SIDES, TokenExport, describe_codec, read_pairs_with_tokens
from audiotok.recipe import Name, Settings, check_key
from audiotok.recipe.hub_names import PathOrName
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

IGNORE_INDEX = -100  # a label that counts in no loss
ROW_GROUP_ROWS = 200
MAX_ID_GAP = 256  # between a tokenizer's last id and a model's first marker, past which it is hardly that model's
_IDS = pa.list_(pa.int32())
_SCHEMAS = {
    "clips": pa.schema({"id": pa.string(), "input_ids": _IDS, "labels": _IDS, "attention_mask": pa.list_(pa.int8())}),
    "pairs": pa.schema(dict.fromkeys(("prompt", "chosen", "rejected"), pa.string())),
}

Markers = list[
    Annotated[int, Field(ge=0, strict=True)] | Annotated[Name, Strict()]
]  # each an id, or a token's spelling
# A split; what the row has before its audio, and how many ids that is; and where the audio lies.
LmRow = tuple[str, tuple[Any, int], list[dict[str, Any]]]


class CodecRequirements(Settings):
    """Of the codec."""

    kind: Name | None = None
    sample_rate: PositiveInt | None = None
    codebooks: PositiveInt | None = None
    codebook_size: PositiveInt | None = None


class LmExport(TokenExport):
    tokenizer: PathOrName
    revision: str | None = None
    preset: str = "generic"
    rows: Literal["clips", "pairs"] = "clips"
    loss: Literal["all", "audio"] = "all"
    max_length: PositiveInt | None = None
    rows_per_file: PositiveInt = 20_000
    # What a preset sets.
    before_text: Markers = Field(default_factory=list)
    before_audio: Markers = Field(["<|audio_start|>"], min_length=1)
    after_audio: Markers = Field(["<|audio_end|>"], min_length=1)
    base: NonNegativeInt | None = None
    stride: NonNegativeInt | None = None
    repeats: Repeats = "keep"
    with_speaker: str = "{text}"
    needs: CodecRequirements = CodecRequirements()

    format_revision: ClassVar[int] = 2

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: Any) -> Any:
        check_key(preset := str(given.get("preset", "generic")), PRESETS)
        return PRESETS[preset] | given

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if "{text}" not in self.with_speaker:
            raise ValueError("with_speaker should hold {text}, as in '{speaker}: {text}'")
        return self

    @property
    def takes_pairs(self) -> bool:
        return self.rows == "pairs"

    def sample_files(self) -> tuple[str, ...]:
        return "train-00000.parquet", "tokenizer/tokenizer.json"

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        return None if summary["rows"] else f"there are no {self.rows} with text and within max_length"

    def identity(self, version: Version) -> dict[str, Any]:
        identity = super().identity(version)
        identity["options"]["tokenizer"] = self._tokenizer_files(_pins_of(version)).digest
        return identity

    def _tokenizer_files(self, pins: ModelPins | None) -> Checkpoint:
        """A tokenizer from the hub stays on the commit that the store first used, until `revision` changes."""
        if pins is None or os.path.isabs(self.tokenizer):
            return find_tokenizer(self.tokenizer, self.revision)
        return pins.find("tokenizer", self.tokenizer, self.revision, find_tokenizer)

    def check(self, stages: StageDescriptions) -> None:
        self._prepared(stages, None)

    def prepare(self, stages: StageDescriptions, pins: ModelPins) -> None:
        self._prepared(stages, pins)

    def _codec(self, stages: StageDescriptions) -> str:
        return "tokens" if self.takes_pairs and "tokens" in stages and not self.codec else self.codec_among(stages)

    def _check_codec(self, name: str, stage: dict[str, Any]) -> None:
        sizes = stage["codebook_sizes"]
        found = {"codebooks": len(sizes), "codebook_size": max(sizes)}
        found |= {"kind": stage["codec"][0], "sample_rate": stage["sample_rate_hz"]} if "codec" in stage else {}
        needs = self.needs.model_dump(exclude_none=True)
        if any(found.get(key, value) != value for key, value in needs.items()):
            wanted = ", ".join(f"{key} {value}" for key, value in needs.items())
            raise AudiotokError(
                f"The lm export's preset {self.preset} needs a codec with {wanted}, but the stage `{name}` is "
                f"{describe_codec(stage)}. Change that, or name another with `codec`."
            )
        if 0 < (self.stride or 0) < max(sizes):
            raise AudiotokError(f"The lm export's stride is {self.stride}, less than a codebook of {max(sizes)}.")

    def _prepared(self, stages: StageDescriptions, pins: ModelPins | None) -> tuple[Vocabulary, Template]:
        self._check_codec(name := self._codec(stages), stages[name])
        return self._fitted(self._tokenizer_files(pins), list(stages[name]["codebook_sizes"]))

    # A run checks before it encodes and writes after, and a large vocabulary takes seconds.
    @cached(LRUCache(2), lambda self, files, sizes: (self.model_dump_json(), files.digest, *sizes), threading.Lock())
    def _fitted(self, files: Checkpoint, sizes: list[int]) -> tuple[Vocabulary, Template]:
        vocabulary = Vocabulary(files)
        first, second, third = map(vocabulary.ids_of, (self.before_text, self.before_audio, self.after_audio))
        stride = max(sizes) if self.stride is None else self.stride
        code_count = max(stride * slot + size for slot, size in enumerate(sizes))
        base = vocabulary.base_after(first + second + third, code_count) if self.base is None else self.base
        template = Template(first, second, third, base, stride, sizes, self.repeats)
        if clash := [it for it in template.markers if it in template.codes]:
            raise AudiotokError(f"The lm export's marker {clash[0]} is also the id of a code. Raise `base`.")
        vocabulary.take(template)
        every = [*template.codes, *template.after_audio]
        if self.takes_pairs and not (
            vocabulary.encodes_to(vocabulary.spell(every), every) and vocabulary.spell_prompt(template, "A word.")
        ):
            raise AudiotokError(f"{self.tokenizer} does not encode its own tokens back to their ids, as pairs need.")
        return vocabulary, template

    def _text(self, text: str, speaker: str | None) -> str:
        parts = {"{text}": text, "{speaker}": speaker or "", "{speaker_lower}": (speaker or "").lower()}
        return re.sub("|".join(parts), lambda it: parts[it[0]], self.with_speaker) if speaker else text

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        codec = self.codec_of_pairs(version) if self.takes_pairs else self._codec(version.stages)
        vocabulary, template = self._prepared(version.stages, _pins_of(version))
        names = unique_hf_split_names(version.manifest[self.rows])
        counts: Counter[str] = Counter()
        left_out: Counter[str] = Counter()

        def completions(stored: ArrayReader, places: list[dict[str, Any]]) -> list[list[int]]:
            return [template.completion(stored.at(codec, at, "tokens")) for at in places]

        def fitting() -> Iterator[tuple[str, Any]]:
            stored = ArrayReader(version)
            rows = (self._pairs if self.takes_pairs else self._clips)(version, codec, vocabulary, template, left_out)
            for split, (known, length), places in rows:
                if self.max_length and length + max(map(len, completions(stored, places))) > self.max_length:
                    left_out["over max_length"] += 1
                else:
                    counts[split] += 1
                    yield names[split], (known, places)

        def cells(known: Any, audio: list[list[int]]) -> tuple[Any, ...]:
            if self.takes_pairs:
                return known, *map(vocabulary.spell, reversed(audio))
            id, prompt = known
            labels = [IGNORE_INDEX] * len(prompt) if self.loss == "audio" else prompt
            return id, prompt + audio[0], labels + audio[0], [1] * (len(prompt) + len(audio[0]))

        def write_part(path: Path, rows: Iterator[Any]) -> None:
            stored, schema = ArrayReader(version), _SCHEMAS[self.rows]
            with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
                while group := [
                    cells(known, completions(stored, places)) for known, places in islice(rows, ROW_GROUP_ROWS)
                ]:
                    writer.write_table(pa.table(list(zip(*group, strict=True)), schema))

        settings = asdict(template), self.loss, version.stages[codec]["folder"], vocabulary.digest
        rows = write_parts(folder, fitting(), self.rows_per_file, ".parquet", settings, write_part)
        write_parquet_card(folder, version, counts, "rows", "`layout.json` gives the template of its ids.", names)
        if self.takes_pairs or len(vocabulary) > vocabulary.own_size:
            with tempfile.TemporaryDirectory() as saved:
                vocabulary.save(Path(saved), template.after_audio[-1] if self.takes_pairs else None)
                for path in sorted(it for it in Path(saved).iterdir() if it.is_file()):
                    folder.draft(f"tokenizer/{path.name}").write_bytes(path.read_bytes())
        summary = {"rows": rows, "left_out": dict(left_out), "vocabulary": len(vocabulary)}
        beyond = min((it for it in (*template.markers, template.base) if it >= vocabulary.own_size), default=0)
        is_far = beyond - vocabulary.own_size > MAX_ID_GAP
        far = f"its tokenizer ends at {vocabulary.own_size - 1}, far below the id {beyond}. Is it the model's own?"
        return {
            "codec": codec,
            "template": asdict(template),
            "tokenizer_commit": vocabulary.commit,
            "summary": with_warnings(summary, far if is_far else None, renaming_warning(names)),
        }

    def _clips(
        self, version: Version, codec: str, vocabulary: Vocabulary, template: Template, left_out: Counter[str]
    ) -> Iterator[LmRow]:
        for clip in version.rows("clips", ["id", "split", "captions", "speaker", at := f"{codec}_at"]):
            if not clip["captions"]:
                left_out["with no caption"] += 1
            for caption in clip["captions"]:
                prompt = template.prompt(vocabulary.encode(self._text(caption, clip["speaker"])))
                yield clip["split"], ((clip["id"], prompt), len(prompt)), [clip[at]]

    def _pairs(
        self, version: Version, codec: str, vocabulary: Vocabulary, template: Template, left_out: Counter[str]
    ) -> Iterator[LmRow]:
        for pair, speaker in zip(read_pairs_with_tokens(version, codec), _speakers(version), strict=True):
            if prompt := vocabulary.spell_prompt(template, self._text(pair["chosen"]["prompt"], speaker)):
                yield pair["split"], prompt, [pair[side]["at"] for side in SIDES]
            else:
                left_out["whose prompt does not encode back to its ids"] += 1


def _pins_of(version: Version) -> ModelPins:
    """They are only read, since an export may have no right to write to the store."""
    return ModelPins(f"{version.store}/models")


def _speakers(version: Version) -> Iterator[str | None]:
    """Of each pair's chosen take, where that is a clip too."""
    with open_database() as db:
        db.load_file("clips", version.table("clips"), ["content", "speaker"])
        chosen = enumerate(pair["chosen"]["content"] for pair in version.rows("pairs", ["chosen.content"]))
        db.load_rows("chosen", pa.schema({"nth": pa.int64(), "content": pa.string()}), chosen)
        query = "SELECT min(speaker) FROM chosen LEFT JOIN clips USING (content) GROUP BY nth ORDER BY nth"
        yield from (speaker for (speaker,) in db.stream(query))
