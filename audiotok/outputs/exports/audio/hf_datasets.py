"""Make `datasets.load_dataset` read an audio export rightly.

It guesses the splits from the files' names, and each column's type from the first rows. Where a guess would be wrong,
the export gets a dataset card that says what is right.
"""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq

from audiotok.outputs.exports.dataset_card import renaming_warning, unique_hf_split_names, write_dataset_card
from audiotok.outputs.exports.output_folder import DATASET_CARD_FILE, OutputFolder, safe_file_name

_JSON_BYTES_SAMPLED = 10 << 20
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def _guessed_splits(splits: Collection[str]) -> dict[str, str] | None:
    """Return the name that `datasets` gives each split by itself, or None if it would merge or miss any."""
    guessed = {
        split: [name for name, words in _SPLIT_WORDS.items() if re.search(rf"(^|[-._ \d])({words})($|[-._ \d])", split)]
        for split in splits
    }
    names = {split: found[0] for split, found in guessed.items() if len(found) == 1}
    return names if len(set(names.values())) == len(splits) else None


def _json_chunks(path: Path, schema: pa.Schema | None = None) -> Iterator[pa.Table]:
    """Read a file of JSON lines in the same chunks as `datasets` does."""
    with path.open("rb") as file:
        while chunk := file.read(_JSON_BYTES_SAMPLED) + file.readline():
            sizes = pj.ReadOptions(use_threads=False, block_size=len(chunk))
            yield pj.read_json(io.BytesIO(chunk), sizes, pj.ParseOptions(explicit_schema=schema))


def _types_are_guessed_alike(paths: Collection[Path]) -> bool:
    expected: pa.Schema | None = None
    for path in paths:
        for index, chunk in enumerate(_json_chunks(path)):
            expected = expected or chunk.schema
            differing = [field for field in chunk.schema if field != expected.field(field.name)]
            if any(index == 0 or field.type != pa.null() for field in differing):
                return False
    return True


def _feature(column_type: pa.DataType) -> dict[str, Any]:
    """Return a type as a dataset card spells it."""
    if pa.types.is_list(column_type):
        inner = _feature(column_type.value_type)
        return {"list": inner.get("dtype", inner)}
    if pa.types.is_struct(column_type):
        return {"struct": [{"name": field.name, **_feature(field.type)} for field in column_type]}
    return {"dtype": {"double": "float64", "float": "float32"}.get(str(column_type), str(column_type))}


class AudioCardWriter:
    """Writes the card of one export, if it needs one. Each method returns a warning, or None."""

    def __init__(self, folder: OutputFolder, splits: Collection[str], signature: str) -> None:
        self._folder, self._signature = folder, signature
        guessed = _guessed_splits(splits)
        self._splits_are_guessed = guessed is not None
        self._names = guessed or (dict.fromkeys(splits, "train") if len(splits) == 1 else unique_hf_split_names(splits))
        self._warning = None if guessed or len(splits) == 1 else renaming_warning(self._names)

    def _write(self, patterns: list[str], **more: Any) -> str | None:
        """Each pattern has {} for the split."""
        if self._folder.holds_foreign(DATASET_CARD_FILE):
            return (
                "`datasets` needs a card to read it rightly, "
                f"but its folder has a {DATASET_CARD_FILE} of yours. Move that away."
            )
        files: dict[str, str | list[str]] = {
            name: [pattern.format(safe_file_name(split).replace("[", "[[]")) for pattern in patterns]
            for split, name in self._names.items()
        }
        write_dataset_card(self._folder, files, self._signature, ["The clips of an audiotok dataset."], **more)
        return self._warning

    def for_folders(self, metadata: Mapping[str, Path], schema: pa.Schema, audio_format: str) -> str | None:
        """`metadata` is each split's metadata.jsonl. No card can give its types, so they may need a copy in Parquet."""
        if _types_are_guessed_alike(metadata.values()):
            return None if self._splits_are_guessed else self._write(["{}/metadata.jsonl", f"{{}}/*.{audio_format}"])
        for split, path in metadata.items():
            copy = self._folder.draft(f"{safe_file_name(split)}/metadata.parquet")
            with copy.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for chunk in _json_chunks(path, schema):
                    writer.write_table(chunk)
        return self._write(["{}/metadata.parquet", f"{{}}/*.{audio_format}"])

    def for_tars(self, members: Mapping[str, pa.DataType], audio_format: str, *, types_are_guessed: bool) -> str | None:
        """`members` are the types of a clip's files other than its audio, by their suffixes."""
        if types_are_guessed and self._splits_are_guessed:
            return None
        columns = {**members, "__key__": pa.string(), "__url__": pa.string()}
        features = [{"name": audio_format, "dtype": "audio"}, *_feature(pa.struct(columns))["struct"]]
        return self._write(["{}-" + "[0-9]" * 6 + ".tar"], dataset_info={"features": features})
