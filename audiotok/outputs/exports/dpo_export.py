"""The `dpo` export, which writes the tokens of preference pairs to files that a trainer can memory-map.

A pair has two sides: a rejected clip and a chosen clip. Row 2k of a split is pair k's rejected clip, and row 2k + 1 is
its chosen clip. Each split S gets these files:

- `data_S.bin` holds the tokens: [rows, frames, codebooks] if padded, or [all frames, codebooks] if ragged.
- `meta_S.jsonl` has one line for each row.
- `info_S.json` lists the rows of each side.
- `offsets_S.bin`, in the ragged layout only, holds the first frame of each row, and then the total.

S is the split's short name, such as "tr" for "train". In the padded layout all rows have the same length, and in the
ragged layout each row has only its own frames. A version is one immutable snapshot of a dataset, and its manifest is
the JSON file that describes it. A stage is a computation that runs on every clip, such as a codec. `folder.draft(name)`
adds a file to the export, and returns the local path at which to write it. An export's layout.json lists its files and
the options that they were written with.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from audiotok.errors import AudiotokError
from audiotok.io.user_values import parse_number
from audiotok.outputs.exports.output_folder import OutputFolder, safe_file_name
from audiotok.outputs.exports.token_export import SIDES, TokenExport, read_pairs_with_tokens
from audiotok.recipe.splits import canonical_split_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Version

DATASET_NAME_BY_SIDE = {"rejected": "perference_0", "chosen": "perference_1"}  # The trainers expect this misspelling.
TOKEN_DTYPE = "<u2"  # little-endian uint16


def short_split_name(split: str) -> str:
    """Return the name that a split has in the export's file names, such as "tr" for "train"."""
    return "tr" if split == "train" else safe_file_name(canonical_split_name(split))


class DpoExport(TokenExport):
    """The export of preference pairs for direct preference optimization (DPO)."""

    layout: Literal["padded", "ragged"] = "padded"
    frames: PositiveInt | None = None  # the maximum length of a row; by default, that of the longest clip
    truncate: bool = False  # Cut a clip that is longer than `frames`, instead of failing.
    drop_last_frame: bool = False

    @property
    def takes_pairs(self) -> bool:
        return True

    def sample_files(self) -> tuple[str, ...]:
        return "meta_tr.jsonl", "info_tr.json"

    def why_empty(self, summary: dict[str, Any]) -> str | None:
        """Return the reason why the export is empty, or None if the `summary` from `write` counts any pairs."""
        return None if summary["pairs"] else "no pair was kept"

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the files of every split. Raise if the codec's tokens do not fit in 16 bits.

        Return the keys to add to layout.json: `frames`, `frame_rate_hz`, `pad_values`, `summary` and perhaps `codec`.
        """
        codec = self.codec_of_pairs(version)
        codebook_sizes = version.stages[codec]["codebook_sizes"]
        if max(codebook_sizes) > np.iinfo(TOKEN_DTYPE).max:
            raise AudiotokError(
                f"The dpo export holds 16 bits a token, too few for a codebook of {max(codebook_sizes)}."
            )
        max_frames = self._max_row_frames(version, codec)

        pair_counts: Counter[str] = Counter()  # Splits with the same short name share their files.
        for split, count in version.manifest["pairs"].items():
            pair_counts[short_split_name(split)] += count

        writer = _DpoSplitWriter(self, version, folder, codec, max_frames)
        for short_name, pair_count in pair_counts.items():
            writer.write_split(short_name, pair_count)

        details: dict[str, Any] = {}
        first_codec = next(name for name, stage in version.stages.items() if "codebook_sizes" in stage)
        if codec != first_codec:  # Readers assume the first codec unless layout.json names another.
            details["codec"] = codec
        return details | {
            "frames": max_frames,
            "frame_rate_hz": version.stages[codec]["frame_rate_hz"],
            "pad_values": codebook_sizes,
            "summary": writer.summary(pair_counts.total()),
        }

    def _max_row_frames(self, version: Version, codec: str) -> int:
        """Return the maximum number of frames in a row: the `frames` option, or else the longest clip's length.

        Raise if a clip is longer than `frames` and `truncate` is off.
        """
        dropped_frames = 1 if self.drop_last_frame else 0
        pairs = read_pairs_with_tokens(version, codec, ["frames", "name"])
        clips = (pair[side] for pair in pairs for side in SIDES)
        lengths_and_names = ((clip["frames"] - dropped_frames, clip["name"]) for clip in clips)
        longest, longest_name = max(lengths_and_names, default=(1, ""))

        if self.frames is None:
            return max(int(longest), 1)
        if longest > self.frames and not self.truncate:
            raise AudiotokError(
                f"{longest_name} has {longest} frames, more than the dpo export's `frames: {self.frames}`. "
                "Raise it, set `truncate: true`, or filter by max_seconds."
            )
        return self.frames


class _DpoSplitWriter:
    """A writer of each split's files, which keeps the totals for the export's summary."""

    def __init__(self, export: DpoExport, version: Version, folder: OutputFolder, codec: str, max_frames: int) -> None:
        self._version = version
        self._folder = folder
        self._codec = codec
        self._max_frames = max_frames
        self._is_padded = export.layout == "padded"
        self._dropped_frames = 1 if export.drop_last_frame else 0
        self._array_reader = ArrayReader(version)
        self._frame_rate_hz = version.stages[codec]["frame_rate_hz"]

        # Each codebook is padded with its own size, which is one more than its largest code.
        pad_values = np.array(version.stages[codec]["codebook_sizes"], TOKEN_DTYPE)
        self._padding = np.tile(pad_values, (max_frames, 1))  # [max_frames, codebooks]

        self._seconds_by_side = dict.fromkeys(SIDES, 0.0)
        self._unpadded_frames = 0

    def write_split(self, short_name: str, pair_count: int) -> None:
        """Write one split's data, meta and info files, and its offsets if it is ragged. Add it to the totals."""
        row_count = 2 * pair_count
        codebook_count = self._padding.shape[1]
        shape = [row_count, self._max_frames, codebook_count]
        data_path = self._folder.draft(f"data_{short_name}.bin", dtype="uint16", shape=shape)
        meta_path = self._folder.draft(f"meta_{short_name}.jsonl")

        offsets = np.zeros(row_count + 1, "<i8")  # each row's first frame, not counting padding, and then the total
        with data_path.open("wb") as data_file, meta_path.open("w") as meta_file:
            for row, (side, clip) in enumerate(self._rows_of_split(short_name)):
                tokens = self._read_tokens(clip)
                data_file.write(tokens.astype(TOKEN_DTYPE, copy=False).data)
                if self._is_padded:
                    data_file.write(self._padding[len(tokens) :].data)
                meta_file.write(json.dumps(_row_metadata(side, clip, self._frame_rate_hz)) + "\n")
                offsets[row + 1] = offsets[row] + len(tokens)
                self._seconds_by_side[side] += len(tokens) / self._frame_rate_hz
        split_frames = int(offsets[-1])
        self._unpadded_frames += split_frames

        if not self._is_padded:
            # The ragged shape is known only now. `draft` kept the list `shape` for the data file's entry in
            # layout.json, so changing the list in place corrects that entry.
            shape[:] = [split_frames, codebook_count]
            offsets_path = self._folder.draft(f"offsets_{short_name}.bin", dtype="int64", shape=[len(offsets)])
            offsets_path.write_bytes(offsets.data)

        self._write_info_file(short_name, row_count)

    def _write_info_file(self, short_name: str, row_count: int) -> None:
        """Write info_S.json, which lists the even rows as rejected and the odd rows as chosen."""
        rows_by_dataset = {
            DATASET_NAME_BY_SIDE["rejected"]: {"idx_list": list(range(0, row_count, 2))},
            DATASET_NAME_BY_SIDE["chosen"]: {"idx_list": list(range(1, row_count, 2))},
        }
        self._folder.draft(f"info_{short_name}.json").write_text(json.dumps(rows_by_dataset))

    def _rows_of_split(self, short_name: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the side ("rejected" or "chosen") and the clip of each row that belongs in this split's files."""
        splits = {split for split in self._version.manifest["pairs"] if short_split_name(split) == short_name}
        for pair in read_pairs_with_tokens(self._version, self._codec):
            if pair["split"] in splits:
                for side in SIDES:
                    yield side, pair[side]

    def _read_tokens(self, clip: dict[str, Any]) -> NDArray[Any]:
        """Return a clip's tokens [frames, codebooks], cut to the exported length. Raise if any exceeds its pad value.

        `clip` is one side of a pair. Its `at` says where its tokens are stored, and `frames` is their full length.
        """
        frames = min(clip["frames"] - self._dropped_frames, self._max_frames)
        tokens = self._array_reader.at(self._codec, clip["at"], "tokens")[:frames]
        if (tokens > self._padding[: len(tokens)]).any():
            raise AudiotokError(f"The stored tokens of {clip['name']} lie outside their codebooks.")
        return tokens

    def summary(self, pair_count: int) -> dict[str, Any]:
        """Return the number of pairs, the hours of each side, and the fraction of written frames that are padding."""
        summary: dict[str, Any] = {"pairs": pair_count}
        for side, seconds in self._seconds_by_side.items():
            summary[f"{side}_hours"] = round(seconds / 3600, 6)
        written_frames = 2 * pair_count * self._max_frames if self._is_padded else self._unpadded_frames
        summary["padding"] = round(1 - self._unpadded_frames / written_frames, 4) if written_frames else 0
        return summary


def _row_metadata(side: str, clip: dict[str, Any], frame_rate_hz: float) -> dict[str, Any]:
    """Return a clip's line in meta_S.jsonl. Values from the user's own table take priority over the clip's.

    `clip` is one side of a pair. Its `extras` is a JSON object with the other columns of the user's table.
    """
    user_columns = json.loads(clip["extras"])

    def seconds_or_none(key: str) -> float | None:
        """Return the time under this key, or None if it is missing, negative or not a number."""
        seconds = parse_number(user_columns.get(key, clip.get(key)))
        return None if seconds is None or seconds < 0 else seconds

    return {
        "dataset": DATASET_NAME_BY_SIDE[side],
        "id": str(user_columns.get("id") or clip["name"]),
        "start_s": seconds_or_none("start_s"),
        "end_s": seconds_or_none("end_s"),
        "original_duration_s": clip["frames"] / frame_rate_hz,
        "vocal_start_s": seconds_or_none("vocal_start_s"),
        "vocal_end_s": seconds_or_none("vocal_end_s"),
        "tags": [str(user_columns.get("tags") or "")],
        "text": clip["prompt"],
    }
