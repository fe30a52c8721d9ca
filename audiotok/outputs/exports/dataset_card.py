"""Write an export's dataset card, from which Hugging Face `datasets` learns which files belong to which split.

A dataset card is a README.md that starts with a YAML header.

A version is one immutable snapshot of a dataset. A stage is a computation that runs on every clip, such as a codec.
`folder.draft(name)` adds a file to the export, and returns the local path at which to write it.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from audiotok.outputs.exports.card_fields import CardFields
from audiotok.outputs.exports.output_folder import DATASET_CARD_FILE, OutputFolder, safe_file_name
from audiotok.store.versions import Version

_OWN_TAGS = ("audio", "audiotok")
_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")  # Printable ASCII runs from the space to the tilde.


def hf_split_name(split: str) -> str:
    """Return a split's name with only the characters that `datasets` allows: letters, digits and underscores."""
    return re.sub(r"\W", "_", safe_file_name(split))


def unique_hf_split_names(splits: Collection[str]) -> dict[str, str]:
    """Map each split to a name that `datasets` allows, adding _2, _3 and so on where names would be the same."""
    # Splits whose names are already allowed go first, so that they keep their names.
    ordered_splits = sorted(splits, key=lambda split: (hf_split_name(split) != split, split))
    hf_name_by_split: dict[str, str] = {}
    used_lowercase_names = {"all"}  # `datasets` reserves this name for the union of the splits.
    for split in ordered_splits:
        hf_name = hf_split_name(split)
        number = 1
        while hf_name.lower() in used_lowercase_names:
            number += 1
            hf_name = f"{hf_split_name(split)}_{number}"
        hf_name_by_split[split] = hf_name
        used_lowercase_names.add(hf_name.lower())
    return hf_name_by_split


def renaming_warning(names: Mapping[str, str]) -> str | None:
    """Return a warning about the splits to which `unique_hf_split_names` added a number, or None if there are none.

    `names` is that function's result, which maps each split to its name in `datasets`.
    """
    phrases = [f"{split} is written as {name}" for split, name in names.items() if name != hf_split_name(split)]
    if not phrases:
        return None
    return f"the split {', and '.join(phrases)}, since `datasets` could not tell it from another."


def write_dataset_card(
    folder: OutputFolder,
    patterns_by_split: Mapping[str, str | list[str]],
    signature: str,
    body: Sequence[str],
    card: CardFields | None = None,
    **extra_header: Any,
) -> None:
    """Write a card that lists the glob patterns of each split's files, followed by the lines of `body`.

    `signature` must change whenever the rows change. `datasets` keys its cache of a folder by the card's config and not
    by the files, so without the signature it would keep returning the old rows.

    `card` has the fields that the user set, and `extra_header` has more keys for the card's YAML header.
    """
    data_files = [{"split": split, "path": patterns} for split, patterns in patterns_by_split.items()]
    config = {"config_name": "default", "data_files": data_files, "description": f"Rows {signature}"}
    header = {"configs": [config], **extra_header}
    header_lines = [f"{key}: {_to_yaml(value)}" for key, value in header.items()]
    tags = list(_OWN_TAGS)
    if card:
        header_lines += [f"{_to_yaml_key(key)}: {_to_yaml(value)}" for key, value in card.header().items()]
        tags += [_to_yaml(tag) for tag in dict.fromkeys(card.tags or ()) if tag not in _OWN_TAGS]
        if card.description:
            body = [card.description.strip(), "", *body]
    lines = ["---", *header_lines, f"tags: [{', '.join(tags)}]", "---", "", *body, ""]
    folder.draft(DATASET_CARD_FILE).write_text("\n".join(lines), "utf-8")


def _to_yaml_key(key: str) -> str:
    """Return a key as YAML. Only a lower-case word that is longer than `null`, `false` and their like is unquoted."""
    return key if re.fullmatch(r"[a-z][a-z_]{5,}", key) else _to_yaml(key)


def _to_yaml(value: Any) -> str:
    """Return a value as one line of YAML, in ASCII.

    JSON is valid YAML, with one exception: JSON escapes a character above U+FFFF as two surrogates, and YAML as one
    code of eight digits. So the value is written as JSON with non-ASCII characters unescaped, and those are escaped
    here.
    """

    def escape(match: re.Match[str]) -> str:
        code_point = ord(match[0])
        return f"\\u{code_point:04x}" if code_point <= 0xFFFF else f"\\U{code_point:08x}"

    return _NOT_PRINTABLE_ASCII.sub(escape, json.dumps(value, ensure_ascii=False))


def write_parquet_card(
    folder: OutputFolder,
    version: Version,
    counts: Mapping[str, int],
    unit: str,
    about: str,
    names: Mapping[str, str] | None = None,
    card: CardFields | None = None,
) -> None:
    """Write the card for files named SPLIT-NUMBER.parquet, after those files have been added to the folder.

    `counts` maps each split to its number of rows, and `unit` is the word for those, such as "clips". `about` is a text
    that describes the export. `names` maps each split to its name in the files, by default its `hf_split_name`.
    """
    names = names or {split: hf_split_name(split) for split in counts}
    body = [f"Version {version.number} of an audiotok dataset. {about}", ""]
    for split, count in counts.items():
        body.append(f"- {names[split]}: {count:,} {unit}")
    for stage_name, stage in version.stages.items():
        if stage.get("commit"):  # Only a model from the Hugging Face Hub has a commit.
            body.append(f"- {stage_name}: `{stage['model']}`")

    patterns_by_split = {names[split]: f"{names[split]}-*.parquet" for split in counts}
    write_dataset_card(folder, patterns_by_split, folder.signature(), body, card)
