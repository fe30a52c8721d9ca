"""Preference pairs in one memory map. Row 2k is pair k's rejected clip and row 2k + 1 its chosen one."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from audiotok.errors import AudiotokError
from audiotok.io.user_values import parse_number
from audiotok.outputs.exports.output_folder import OutputFolder, safe_file_name
from audiotok.outputs.exports.token_export import TokenExport, read_pairs_with_tokens
from audiotok.recipe.splits import canonical_split_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

DATASET_NAME_BY_SIDE = {"rejected": "perference_0", "chosen": "perference_1"}  # the trainers spell it so
TOKEN_DTYPE = "<u2"


def short_split_name(split: str) -> str:
    return "tr" if split == "train" else safe_file_name(canonical_split_name(split))


def _meta(side: str, clip: dict[str, Any], frame_rate_hz: float) -> dict[str, Any]:
    columns = json.loads(clip["extras"])

    def time(key: str) -> float | None:
        seconds = parse_number(columns.get(key, clip.get(key)))
        return None if seconds is None or seconds < 0 else seconds

    return {
        "dataset": DATASET_NAME_BY_SIDE[side],
        "id": str(columns.get("id") or clip["name"]),
        "start_s": time("start_s"),
        "end_s": time("end_s"),
        "original_duration_s": clip["frames"] / frame_rate_hz,
        "vocal_start_s": time("vocal_start_s"),
        "vocal_end_s": time("vocal_end_s"),
        "tags": [str(columns.get("tags") or "")],
        "text": clip["prompt"],
    }


class DpoExport(TokenExport):
    layout: Literal["padded", "ragged"] = "padded"
    frames: PositiveInt | None = None
    truncate: bool = False
    drop_last_frame: bool = False

    @property
    def takes_pairs(self) -> bool:
        return True

    def sample_files(self) -> tuple[str, ...]:
        return "meta_tr.jsonl", "info_tr.json"

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        return None if summary["pairs"] else "no pair was kept"

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        stage = self.codec_of_pairs(version)
        sizes, frame_rate_hz = (version.stages[stage][key] for key in ("codebook_sizes", "frame_rate_hz"))
        if max(sizes) > np.iinfo(TOKEN_DTYPE).max:
            raise AudiotokError(f"The dpo export holds 16 bits a token, too few for a codebook of {max(sizes)}.")
        frames = self._frames(version, stage)
        padding = np.tile(np.array(sizes, TOKEN_DTYPE), (frames, 1))
        stored = ArrayReader(version)
        pair_counts: Counter[str] = Counter()
        for split, count in version.manifest["pairs"].items():
            pair_counts[short_split_name(split)] += count
        seconds = dict.fromkeys(DATASET_NAME_BY_SIDE, 0.0)
        real_frames = 0
        for name, count in pair_counts.items():
            shape = [2 * count, frames, len(sizes)]
            data_path = folder.draft(f"data_{name}.bin", dtype="uint16", shape=shape)
            offsets = np.zeros(2 * count + 1, "<i8")
            with data_path.open("wb") as data, folder.draft(f"meta_{name}.jsonl").open("w") as meta:
                for row, (side, clip) in enumerate(_clips(version, stage, name)):
                    tokens = stored.at(stage, clip["at"], "tokens")[
                        : min(clip["frames"] - self.drop_last_frame, frames)
                    ]
                    if (tokens > padding[: len(tokens)]).any():
                        raise AudiotokError(f"The stored tokens of {clip['name']} lie outside their codebooks.")
                    data.write(tokens.astype(TOKEN_DTYPE, copy=False).data)
                    if self.layout == "padded":
                        data.write(padding[len(tokens) :].data)
                    meta.write(json.dumps(_meta(side, clip, frame_rate_hz)) + "\n")
                    offsets[row + 1] = offsets[row] + len(tokens)
                    seconds[side] += len(tokens) / frame_rate_hz
            real_frames += int(offsets[-1])
            if self.layout == "ragged":
                shape[:2] = [int(offsets[-1])]
                folder.draft(f"offsets_{name}.bin", dtype="int64", shape=[len(offsets)]).write_bytes(offsets.data)
            rows = {
                key: {"idx_list": list(range(first, 2 * count, 2))}
                for first, key in enumerate(DATASET_NAME_BY_SIDE.values())
            }
            folder.draft(f"info_{name}.json").write_text(json.dumps(rows))
        cells = 2 * pair_counts.total() * frames if self.layout == "padded" else real_frames
        summary = {
            "pairs": pair_counts.total(),
            **{f"{side}_hours": round(total / 3600, 6) for side, total in seconds.items()},
            "padding": round(1 - real_frames / cells, 4) if cells else 0,
        }
        first = next(name for name, it in version.stages.items() if "codebook_sizes" in it)
        named = {} if stage == first else {"codec": stage}
        return named | {"frames": frames, "frame_rate_hz": frame_rate_hz, "pad_values": sizes, "summary": summary}

    def _frames(self, version: Version, stage: str) -> int:
        clips = (
            pair[side]
            for pair in read_pairs_with_tokens(version, stage, ["frames", "name"])
            for side in DATASET_NAME_BY_SIDE
        )
        lengths = ((clip["frames"] - self.drop_last_frame, clip["name"]) for clip in clips)
        longest, name = max(lengths, default=(1, ""))
        if self.frames and longest > self.frames and not self.truncate:
            raise AudiotokError(
                f"{name} has {longest} frames, more than the dpo export's `frames: {self.frames}`. "
                "Raise it, set `truncate: true`, or filter by max_seconds."
            )
        return self.frames or max(int(longest), 1)


def _clips(version: Version, stage: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    splits = {split for split in version.manifest["pairs"] if short_split_name(split) == name}
    return (
        (side, pair[side])
        for pair in read_pairs_with_tokens(version, stage)
        if pair["split"] in splits
        for side in DATASET_NAME_BY_SIDE
    )
