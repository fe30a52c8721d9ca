"""The `lm` export, which writes training data for a language model that generates speech.

Each row holds text and audio as ids of one vocabulary. Markers are special ids that show where the text or the audio
starts or ends. Codes are the codec's tokens, and each gets an id too. A `Template` says which ids these are, and a
`Vocabulary` is the model's text tokenizer with those ids added. A stage is a part of the recipe, such as a codec.

A preset is a set of default options for one family of models. A version is one immutable snapshot of a dataset, and its
manifest is the JSON file that describes it. The store is the folder that keeps the versions. Its pins record which
commit of each Hugging Face Hub model it uses. Ready-made tokens are tokens that the user supplied with preference
pairs, in place of audio. An export's layout.json lists its files and the options that they were written with.
"""

import os
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from cachetools import LRUCache, cached
from pydantic import Field, NonNegativeInt, PositiveInt, Strict, model_validator

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint, ModelPins, find_tokenizer
from audiotok.outputs.exports.base import StageDescriptions, with_warnings
from audiotok.outputs.exports.card_fields import CardFields
from audiotok.outputs.exports.dataset_card import renaming_warning, unique_hf_split_names, write_parquet_card
from audiotok.outputs.exports.lm.lm_rows import ClipRowBuilder, PairRowBuilder
from audiotok.outputs.exports.lm.template import PRESETS, Repeats, Template
from audiotok.outputs.exports.lm.vocabulary import Vocabulary
from audiotok.outputs.exports.numbered_parts import write_parts
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.outputs.exports.token_export import TokenExport, describe_codec
from audiotok.recipe import Name, Settings, check_key
from audiotok.recipe.hub_names import PathOrName
from audiotok.store.versions import Version

# If the template's ids start further than this beyond the tokenizer's last id, it is probably another model's.
MAX_ID_GAP = 256

_MarkerId = Annotated[int, Field(ge=0, strict=True)]
_MarkerSpelling = Annotated[Name, Strict()]
Markers = list[_MarkerId | _MarkerSpelling]


class CodecRequirements(Settings):
    """The properties that a model requires of its codec. A property that is None may have any value."""

    kind: Name | None = None
    sample_rate: PositiveInt | None = None
    codebooks: PositiveInt | None = None
    codebook_size: PositiveInt | None = None


def _vocabulary_cache_key(export: "LmExport", checkpoint: Checkpoint, codebook_sizes: list[int]) -> tuple[Any, ...]:
    """Return the cache key for `LmExport._load_vocabulary`: the options, the tokenizer's hash and the sizes."""
    return export.model_dump_json(), checkpoint.digest, *codebook_sizes


class LmExport(TokenExport):
    """The export of text and audio as sequences for a language model, in files named SPLIT-NUMBER.parquet."""

    tokenizer: PathOrName  # the model's own text tokenizer, as a folder or a name on the Hugging Face Hub
    revision: str | None = None  # the tokenizer's revision on the Hub
    preset: str = "generic"
    rows: Literal["clips", "pairs"] = "clips"
    loss: Literal["all", "audio"] = "all"  # With "audio", the labels of the prompt are masked.
    max_length: PositiveInt | None = None  # A row with more ids is left out.
    rows_per_file: PositiveInt = 20_000
    card: CardFields | None = None

    # A preset gives defaults for the options below.
    before_text: Markers = Field(default_factory=list)
    before_audio: Markers = Field(["<|audio_start|>"], min_length=1)
    after_audio: Markers = Field(["<|audio_end|>"], min_length=1)
    base: NonNegativeInt | None = None  # the id of the first code; by default, after the vocabulary and the markers
    stride: NonNegativeInt | None = None  # from one codebook's ids to the next's; by default, the largest one's size
    repeats: Repeats = "keep"
    with_speaker: str = "{text}"  # the format of the text, for a clip that has a speaker
    needs: CodecRequirements = CodecRequirements()

    format_revision: ClassVar[int] = 2
    added_options = ("card",)

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, user_options: Any) -> Any:
        """Fill in the preset's value for each option that the user did not set."""
        preset = str(user_options.get("preset", "generic"))
        check_key(preset, PRESETS)
        return PRESETS[preset] | user_options

    @model_validator(mode="after")
    def _check_speaker_format(self) -> Self:
        if "{text}" not in self.with_speaker:
            raise ValueError("with_speaker should hold {text}, as in '{speaker}: {text}'")
        return self

    @property
    def takes_pairs(self) -> bool:
        return self.rows == "pairs"

    def sample_files(self) -> tuple[str, ...]:
        return "train-00000.parquet", "tokenizer/tokenizer.json"

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        """Return the reason why the export is empty, or None if the `summary` from `write` counts any rows."""
        return None if summary["rows"] else f"there are no {self.rows} with text and within max_length"

    def identity(self, version: Version) -> dict[str, Any]:
        """Return everything that the output depends on. The tokenizer counts by a hash of its files, not its name."""
        identity = super().identity(version)
        identity["options"]["tokenizer"] = self._find_tokenizer(_pins_of_store(version)).digest
        return identity

    def check(self, stages: StageDescriptions) -> None:
        """Raise if the codec or the tokenizer does not fit the options."""
        self._check_and_load(stages, pins=None)

    def prepare(self, stages: StageDescriptions, pins: ModelPins) -> None:
        """Raise if the codec or the tokenizer does not fit the options, and pin the tokenizer's commit."""
        self._check_and_load(stages, pins)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the rows, the dataset card and any changed tokenizer, and return the details for layout.json."""
        codec = self.codec_of_pairs(version) if self.takes_pairs else self._codec_stage_name(version.stages)
        vocabulary, template = self._check_and_load(version.stages, _pins_of_store(version))
        builder_class = PairRowBuilder if self.takes_pairs else ClipRowBuilder
        builder = builder_class(
            version, codec, vocabulary, template, self.with_speaker, self.max_length, mask_prompt=self.loss == "audio"
        )

        count_by_split = version.manifest[self.rows]  # `self.rows` is "clips" or "pairs".
        split_names = unique_hf_split_names(count_by_split)
        planned_rows = builder.plan_rows(split_names)  # These hold the tokens' locations, and not the tokens.
        # A file is written again if its rows or these settings change.
        settings = (asdict(template), self.loss, version.stages[codec]["folder"], vocabulary.digest)
        row_count = write_parts(folder, planned_rows, self.rows_per_file, ".parquet", settings, builder.write_file)

        card_text = "`layout.json` gives the template of its ids."
        write_parquet_card(folder, version, builder.row_counts, "rows", card_text, split_names, self.card)
        has_new_tokens = len(vocabulary) > vocabulary.own_size  # `own_size` is the tokenizer's original size.
        if self.takes_pairs or has_new_tokens:
            self._write_tokenizer(folder, vocabulary, template)

        summary = {"rows": row_count, "left_out": dict(builder.left_out), "vocabulary": len(vocabulary)}
        warnings = [_id_gap_warning(vocabulary, template), renaming_warning(split_names)]
        unnamed_count = builder.counts_by_has_speaker[False]
        if "{speaker" in self.with_speaker and unnamed_count:
            summary["no_speaker"] = unnamed_count
            if builder.counts_by_has_speaker[True]:
                warnings.append(f"{self.rows} with no speaker, whose text has no name before it: {unnamed_count:,}.")
        return {
            "codec": codec,
            "template": asdict(template),
            "tokenizer_commit": vocabulary.commit,
            "summary": with_warnings(summary, *warnings),
        }

    def _write_tokenizer(self, folder: OutputFolder, vocabulary: Vocabulary, template: Template) -> None:
        """Save the extended tokenizer in the export's subfolder tokenizer/.

        Rows of pairs are strings, which the trainer encodes itself. For those, the saved tokenizer adds no special
        tokens, and its end-of-sequence token is the last marker of a row.
        """
        last_id = template.after_audio[-1] if self.takes_pairs else None
        with tempfile.TemporaryDirectory() as temporary_folder:
            vocabulary.save(Path(temporary_folder), last_id)
            for path in sorted(Path(temporary_folder).iterdir()):
                if path.is_file():
                    folder.draft(f"tokenizer/{path.name}").write_bytes(path.read_bytes())

    def _find_tokenizer(self, pins: ModelPins | None) -> Checkpoint:
        """Locate the tokenizer's files.

        With `pins`, a tokenizer from the Hub stays on the commit that the store first used, until `revision` changes.
        """
        if pins is None or os.path.isabs(self.tokenizer):
            return find_tokenizer(self.tokenizer, self.revision)
        return pins.find("tokenizer", self.tokenizer, self.revision, find_tokenizer)

    def _codec_stage_name(self, stages: StageDescriptions) -> str:
        """Return the name of the stage whose tokens to export.

        For pairs with ready-made tokens and no `codec` option, that is the stage named "tokens". Otherwise it is one of
        the recipe's codecs.
        """
        if self.takes_pairs and "tokens" in stages and not self.codec:
            return "tokens"
        return self.codec_among(stages)

    def _check_and_load(self, stages: StageDescriptions, pins: ModelPins | None) -> tuple[Vocabulary, Template]:
        """Check the codec against the options, and return the vocabulary and the template for it."""
        stage_name = self._codec_stage_name(stages)
        self._check_codec(stage_name, stages[stage_name])
        return self._load_vocabulary(self._find_tokenizer(pins), list(stages[stage_name]["codebook_sizes"]))

    def _check_codec(self, stage_name: str, stage: dict[str, Any]) -> None:
        """Raise if a codec stage does not meet the `needs` option, or has a codebook larger than `stride`."""
        codebook_sizes = stage["codebook_sizes"]
        actual_by_property = {"codebooks": len(codebook_sizes), "codebook_size": max(codebook_sizes)}
        if "codec" in stage:  # The kind and the sample rate of ready-made tokens are unknown, so they are not checked.
            actual_by_property |= {"kind": stage["codec"][0], "sample_rate": stage["sample_rate_hz"]}

        required_by_property = self.needs.model_dump(exclude_none=True)
        has_mismatch = any(
            property_name in actual_by_property and actual_by_property[property_name] != required_value
            for property_name, required_value in required_by_property.items()
        )
        if has_mismatch:
            requirements = ", ".join(
                f"{property_name} {required_value}" for property_name, required_value in required_by_property.items()
            )
            raise AudiotokError(
                f"The lm export's preset {self.preset} needs a codec with {requirements}, but the stage "
                f"`{stage_name}` is {describe_codec(stage)}. Change that, or name another with `codec`."
            )
        # A stride of 0 is allowed, and lets all codebooks share ids.
        if self.stride and self.stride < max(codebook_sizes):
            raise AudiotokError(
                f"The lm export's stride is {self.stride}, less than a codebook of {max(codebook_sizes)}."
            )

    @cached(LRUCache(2), key=_vocabulary_cache_key, lock=threading.Lock())
    def _load_vocabulary(self, checkpoint: Checkpoint, codebook_sizes: list[int]) -> tuple[Vocabulary, Template]:
        """Load the tokenizer, build the template, and add the template's ids to the tokenizer.

        The result is cached, because a large vocabulary takes seconds, and a run needs it to check and again to write.
        """
        vocabulary = Vocabulary(checkpoint)
        template = self._build_template(vocabulary, codebook_sizes)
        vocabulary.take(template)  # This adds a token for each of the template's ids.
        if self.takes_pairs and not _survives_round_trip(vocabulary, template):
            raise AudiotokError(f"{self.tokenizer} does not encode its own tokens back to their ids, as pairs need.")
        return vocabulary, template

    def _build_template(self, vocabulary: Vocabulary, codebook_sizes: list[int]) -> Template:
        """Return the template that the options describe, with defaults for `stride` and `base`.

        A marker that is given as a new string is added to the vocabulary. Raise if a marker's id is also a code's id.
        """
        before_text = vocabulary.ids_of(self.before_text)
        before_audio = vocabulary.ids_of(self.before_audio)
        after_audio = vocabulary.ids_of(self.after_audio)
        stride = max(codebook_sizes) if self.stride is None else self.stride
        base = self.base
        if base is None:
            # Codebook `index` has the ids from base + stride * index, so this many ids cover all codebooks.
            code_count = max(stride * index + size for index, size in enumerate(codebook_sizes))
            base = vocabulary.first_code_id(before_text + before_audio + after_audio, code_count)

        template = Template(before_text, before_audio, after_audio, base, stride, codebook_sizes, self.repeats)
        for marker in template.markers:
            if marker in template.codes:
                raise AudiotokError(f"The lm export's marker {marker} is also the id of a code. Raise `base`.")
        return template


def _survives_round_trip(vocabulary: Vocabulary, template: Template) -> bool:
    """Return True if all audio ids and a sample prompt can be written as strings that encode back to the same ids.

    `spell` turns ids into a string. `spell_prompt` returns None if it finds no string that gives the prompt's ids.
    """
    completion_ids = [*template.codes, *template.after_audio]
    if not vocabulary.encodes_to(vocabulary.spell(completion_ids), completion_ids):
        return False
    return vocabulary.spell_prompt(template, "A word.") is not None


def _id_gap_warning(vocabulary: Vocabulary, template: Template) -> str | None:
    """Return a warning if the template's ids start far beyond the original tokenizer, which may be the wrong one."""
    original_size = vocabulary.own_size
    new_ids = [token_id for token_id in (*template.markers, template.base) if token_id >= original_size]
    if not new_ids or min(new_ids) - original_size <= MAX_ID_GAP:
        return None
    return f"its tokenizer ends at {original_size - 1}, far below the id {min(new_ids)}. Is it the model's own?"


def _pins_of_store(version: Version) -> ModelPins:
    """Return the model commits that the version's store has pinned.

    They are only read and never saved, because an export may not have permission to write to the store.
    """
    return ModelPins(f"{version.store}/models")
