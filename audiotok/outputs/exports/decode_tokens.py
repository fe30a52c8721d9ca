"""Decode stored codec tokens back into audio, for the `audiotok decode` command.

The tokens come from a store or from a `dpo` export. A store is the folder that keeps a dataset's versions, which are
its numbered snapshots. A `dpo` export holds preference pairs, each with a chosen clip and a rejected clip. Its
layout.json describes the models that made the tokens.
"""

from typing import Any

from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.models.codecs import load_codec, load_recorded_codec
from audiotok.outputs.exports.dpo_reader import open_pairs
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Store

# The tokens [frames, codebooks], and the recorded description of their codec, from which that codec can be loaded.
TokensAndCodec = tuple[Any, dict[str, Any]]


def _read_from_store(store: str, which: str, version_number: int | None) -> TokensAndCodec:
    """Return the tokens of the first clip whose id, name or index is `which`, and the description of their codec."""
    version = Store(store).version(version_number)
    tokens_column = version.column("tokens")
    if not tokens_column:
        raise AudiotokError(f"Version {version.number} of {store} was made without the codec stage.")

    location_column = f"{tokens_column.stage}_at"  # This column says where each clip's tokens are stored.
    for index, clip in enumerate(version.rows("clips", ["id", "name", location_column])):
        if which in (clip["id"], clip["name"], str(index)):
            return ArrayReader(version).of(clip, tokens_column.name), version.stages[tokens_column.stage]
    raise AudiotokError(f"Version {version.number} of {store} has no clip with the id, name or index '{which}'.")


def _read_from_dpo_export(folder: str, row: str, split: str) -> TokensAndCodec:
    """Return the tokens of one row of a split, and the description of their codec.

    `row` is the row's number, as the user typed it. Row 2k is pair k's rejected clip, and row 2k + 1 is its chosen
    clip.
    """
    pairs = open_pairs(folder, split)
    row_count = 2 * len(pairs)
    if not row.isdecimal() or int(row) >= row_count:
        raise AudiotokError(f"{folder} has the rows 0 to {row_count - 1}, and no row '{row}'.")
    pair_index, is_chosen = divmod(int(row), 2)
    side = "chosen" if is_chosen else "rejected"

    # layout.json names the codec only if it is not the first. Only a codec's description has `codebook_sizes`.
    description_by_stage = pairs.layout["models"]
    codec_description = description_by_stage.get(pairs.layout.get("codec"))
    if not codec_description:
        codec_description = next(
            description for description in description_by_stage.values() if "codebook_sizes" in description
        )
    return pairs[pair_index][side], codec_description


def decode_stored(
    source: str, which: str, model: str | None, version: int | None, split: str | None
) -> tuple[Samples, int]:
    """Decode one clip's tokens, and return the samples and their rate in Hz.

    If `source` is a store, `which` is a clip's id, name or index in `version` (by default the current one). If `source`
    is a `dpo` export, `which` is a row's number in `split` (by default "train"). `model` names the codec to decode
    with, in place of the one that is recorded with the tokens.
    """
    is_export = files.path_type(f"{files.absolute(source)}/layout.json") is not None
    if is_export:
        tokens, codec_description = _read_from_dpo_export(source, which, split or "train")
    else:
        tokens, codec_description = _read_from_store(source, which, version)

    codebook_count = tokens.shape[1]
    codec = load_codec(model, codebook_count) if model else load_recorded_codec(codec_description)
    return codec.decode(tokens), codec.geometry.sample_rate_hz
