"""The dataset card by which `datasets` finds a folder's splits."""

import json
import re
from collections.abc import Mapping

from audiotok.exports.folder import CARD, Folder, file_name
from audiotok.store.versions import Version


def split_name(split: str) -> str:
    return re.sub(r"\W", "_", file_name(split))  # all that `datasets` allows


def write_card(folder: Folder, version: Version, counts: Mapping[str, int], unit: str, about: str) -> None:
    """For files named SPLIT-NUMBER.parquet."""
    data_files = [{"split": name, "path": f"{name}-*.parquet"} for name in dict.fromkeys(map(split_name, counts))]
    # `datasets` keys its cache of a folder by this config, and not by the files, so it would go on giving the old rows.
    config = {"config_name": "default", "data_files": data_files, "description": f"Rows {folder.signature()}"}
    lines = [
        "---",
        f"configs: {json.dumps([config])}",
        "tags: [audio, audiotok]",
        "---",
        "",
        f"Version {version.number} of an audiotok dataset. {about}",
        "",
        *(f"- {split_name(split)}: {count:,} {unit}" for split, count in counts.items()),
        *(f"- {name}: `{stage['model']}`" for name, stage in version.stages.items() if stage.get("commit")),
        "",
    ]
    folder.draft(CARD).write_text("\n".join(lines), "utf-8")
