"""Make sure that Hugging Face's `datasets.load_dataset` reads an audio export correctly.

That function infers the splits from the files' names, and each column's type from the first rows. Where it would infer
wrongly, the export gets a dataset card: a README.md whose YAML header states the splits or the types. It also gets
one if the user sets `card`.
"""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq

from audiotok.outputs.exports.card_fields import CardFields
from audiotok.outputs.exports.dataset_card import renaming_warning, unique_hf_split_names, write_dataset_card
from audiotok.outputs.exports.output_folder import DATASET_CARD_FILE, OutputFolder, safe_file_name

# These three copy the rules of `datasets`.
_JSON_CHUNK_BYTES = 10 << 20
_WORD_SEPARATOR = r"[-._ \d]"
_KEYWORDS_BY_SPLIT = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}

_CARD_NAMES_OF_TYPES = {"double": "float64", "float": "float32"}  # where they differ from Arrow's names


class AudioCardWriter:
    """The writer of an audio export's dataset card. `signature` must change whenever the export's rows change."""

    def __init__(
        self, folder: OutputFolder, splits: Collection[str], signature: str, card: CardFields | None = None
    ) -> None:
        """Choose each split's name in `datasets`.

        The names that `datasets` would infer are used if it can tell all splits apart. Otherwise a single split is
        named "train", and several splits get their own names, changed to a form that `datasets` allows.
        """
        self._folder = folder
        self._signature = signature
        self._card = card

        inferred_names = _infer_split_names(splits)
        self._splits_can_be_inferred = inferred_names is not None
        self._renaming_warning = None
        if inferred_names:
            self._hf_name_by_split = inferred_names
        elif len(splits) == 1:
            self._hf_name_by_split = dict.fromkeys(splits, "train")
        else:
            self._hf_name_by_split = unique_hf_split_names(splits)
            self._renaming_warning = renaming_warning(self._hf_name_by_split)

    def write_for_folders(self, metadata_paths: Mapping[str, Path], schema: pa.Schema, audio_format: str) -> str | None:
        """Write a card for the `folder` layout if it needs one. Return a warning for the user, or None.

        `metadata_paths` maps each split to its metadata.jsonl. A card cannot state the types of that file, so if they
        would be inferred wrongly, each split also gets the same rows in Parquet, with this `schema`.
        """
        audio_pattern = "{split}/*." + audio_format
        if _json_types_can_be_inferred(metadata_paths.values()):
            if self._splits_can_be_inferred and not self._card:
                return None
            return self._write_card(["{split}/metadata.jsonl", audio_pattern])

        for split, jsonl_path in metadata_paths.items():
            parquet_path = self._folder.draft(f"{safe_file_name(split)}/metadata.parquet")
            with parquet_path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for chunk in _read_json_chunks(jsonl_path, schema):
                    writer.write_table(chunk)
        return self._write_card(["{split}/metadata.parquet", audio_pattern])

    def write_for_tars(
        self, member_types: Mapping[str, pa.DataType], audio_format: str, *, types_can_be_inferred: bool
    ) -> str | None:
        """Write a card for the `webdataset` layout if it needs one. Return a warning for the user, or None.

        `member_types` has the type of each of a clip's files other than its audio, by the file's suffix.
        """
        if types_can_be_inferred and self._splits_can_be_inferred and not self._card:
            return None
        column_types = {**member_types, "__key__": pa.string(), "__url__": pa.string()}  # `datasets` adds the last two.
        features = [{"name": audio_format, "dtype": "audio"}]
        for name, column_type in column_types.items():
            features.append({"name": name, **_to_card_feature(column_type)})
        six_digits = "[0-9]" * 6
        return self._write_card(["{split}-" + six_digits + ".tar"], dataset_info={"features": features})

    def _write_card(self, patterns: list[str], **extra_header: Any) -> str | None:
        """Write the card, unless the user has a README.md there. Return a warning for the user, or None.

        `patterns` are glob patterns for the files of a split, with "{split}" in place of its name.

        `extra_header` has more keys for the card's YAML header.
        """
        # A foreign file is one that no export wrote. If the user asked for a card, such a file is an error.
        if self._folder.holds_foreign(DATASET_CARD_FILE) and not self._card:
            return (
                "`datasets` needs a card to read it rightly, "
                f"but its folder has a {DATASET_CARD_FILE} of yours. Move that away."
            )
        patterns_by_split: dict[str, str | list[str]] = {}
        for split, hf_name in self._hf_name_by_split.items():
            glob_escaped = safe_file_name(split).replace("[", "[[]")  # In a glob, "[[]" matches a literal "[".
            patterns_by_split[hf_name] = [pattern.format(split=glob_escaped) for pattern in patterns]
        body = ["The clips of an audiotok dataset."]
        write_dataset_card(self._folder, patterns_by_split, self._signature, body, self._card, **extra_header)
        return self._renaming_warning


def _infer_split_names(splits: Collection[str]) -> dict[str, str] | None:
    """Return the name that `datasets` would infer for each split, or None if it would merge or miss any split.

    `datasets` looks for a keyword that is a whole word of the name. So "dev-clean" becomes "validation", but "device"
    matches nothing.
    """
    hf_name_by_split = {}
    for split in splits:
        matching_hf_names = [
            hf_name
            for hf_name, keywords in _KEYWORDS_BY_SPLIT.items()
            if re.search(rf"(^|{_WORD_SEPARATOR})({keywords})($|{_WORD_SEPARATOR})", split)
        ]
        if len(matching_hf_names) != 1:
            return None
        hf_name_by_split[split] = matching_hf_names[0]
    are_distinct = len(set(hf_name_by_split.values())) == len(splits)
    return hf_name_by_split if are_distinct else None


def _read_json_chunks(path: Path, schema: pa.Schema | None = None) -> Iterator[pa.Table]:
    """Yield a file of JSON lines as tables, split at the same places as `datasets` splits it.

    With no `schema`, the column types of each table are inferred from its own lines.
    """
    with path.open("rb") as file:
        while chunk := file.read(_JSON_CHUNK_BYTES):
            chunk += file.readline()  # Complete the last line.
            read_options = pj.ReadOptions(use_threads=False, block_size=len(chunk))
            yield pj.read_json(io.BytesIO(chunk), read_options, pj.ParseOptions(explicit_schema=schema))


def _json_types_can_be_inferred(paths: Collection[Path]) -> bool:
    """Return True if the types that are inferred from the first chunk of JSON lines fit all chunks of all files."""
    expected_schema: pa.Schema | None = None
    for path in paths:
        for chunk_index, chunk in enumerate(_read_json_chunks(path)):
            expected_schema = expected_schema or chunk.schema
            for field in chunk.schema:
                # A column that is all null does no harm once the file's first chunk has set its type.
                is_harmless_null = chunk_index > 0 and field.type == pa.null()
                if field != expected_schema.field(field.name) and not is_harmless_null:
                    return False
    return True


def _to_card_feature(column_type: pa.DataType) -> dict[str, Any]:
    """Return an Arrow type in the notation of a dataset card's `features`.

    For example, double gives {"dtype": "float64"}, list<string> gives {"list": "string"}, and struct<id: string> gives
    {"struct": [{"name": "id", "dtype": "string"}]}.
    """
    if pa.types.is_list(column_type):
        element_feature = _to_card_feature(column_type.value_type)
        return {"list": element_feature.get("dtype", element_feature)}  # A list of scalars names only their dtype.
    if pa.types.is_struct(column_type):
        return {"struct": [{"name": field.name, **_to_card_feature(field.type)} for field in column_type]}
    arrow_name = str(column_type)
    return {"dtype": _CARD_NAMES_OF_TYPES.get(arrow_name, arrow_name)}
