"""The dataset card by which `datasets` finds a folder's splits."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any

from audiotok.outputs.exports.output_folder import DATASET_CARD_FILE, OutputFolder, safe_file_name
from audiotok.store.versions import Version


def hf_split_name(split: str) -> str:
    return re.sub(r"\W", "_", safe_file_name(split))  # all that `datasets` allows


def unique_hf_split_names(splits: Collection[str]) -> dict[str, str]:
    """Return a name for each split that `datasets` allows. Where two would be the same, the later gets a number."""
    names: dict[str, str] = {}
    taken = {"all"}  # which `datasets` keeps for the union of the splits
    for split in sorted(splits, key=lambda split: (hf_split_name(split) != split, split)):
        candidates = (hf_split_name(split) + f"_{number}" * (number > 1) for number in count(1))
        names[split] = next(name for name in candidates if name.lower() not in taken)
        taken.add(names[split].lower())
    return names


def renaming_warning(names: Mapping[str, str]) -> str | None:
    renamed = [f"{split} is written as {name}" for split, name in names.items() if name != hf_split_name(split)]
    return f"the split {', and '.join(renamed)}, since `datasets` could not tell it from another." if renamed else None


def write_dataset_card(
    folder: OutputFolder, files: Mapping[str, str | list[str]], signature: str, body: Sequence[str], **more: Any
) -> None:
    """`files` holds each split's patterns, and `more` any further keys of the card's header."""
    data_files = [{"split": name, "path": patterns} for name, patterns in files.items()]
    # `datasets` keys its cache of a folder by this config, and not by the files, so it would go on giving the old rows.
    config = {"config_name": "default", "data_files": data_files, "description": f"Rows {signature}"}
    header = [f"{key}: {_as_yaml(value)}" for key, value in {"configs": [config], **more}.items()]
    lines = ["---", *header, "tags: [audio, audiotok]", "---", "", *body, ""]
    folder.draft(DATASET_CARD_FILE).write_text("\n".join(lines), "utf-8")


def _as_yaml(value: Any) -> str:
    """Return JSON that is YAML as well. The two escape a character past U+FFFF in different ways."""

    def escaped(character: re.Match[str]) -> str:
        code = ord(character[0])
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return re.sub(r"[^ -~]", escaped, json.dumps(value, ensure_ascii=False))


def write_parquet_card(
    folder: OutputFolder,
    version: Version,
    counts: Mapping[str, int],
    unit: str,
    about: str,
    names: Mapping[str, str] | None = None,
) -> None:
    """Write the card for files named SPLIT-NUMBER.parquet. `names` gives each split's name there."""
    names = names or {split: hf_split_name(split) for split in counts}
    body = [
        f"Version {version.number} of an audiotok dataset. {about}",
        "",
        *(f"- {names[split]}: {rows:,} {unit}" for split, rows in counts.items()),
        *(f"- {name}: `{stage['model']}`" for name, stage in version.stages.items() if stage.get("commit")),
    ]
    write_dataset_card(
        folder, {names[split]: f"{names[split]}-*.parquet" for split in counts}, folder.signature(), body
    )
