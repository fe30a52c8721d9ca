"""Turn the tokens of a store, or of a `dpo` export, back into sound."""

from typing import Any

from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.models.codecs import load_codec, load_recorded_codec
from audiotok.outputs.exports.dpo_reader import open_pairs
from audiotok.store.array_reader import ArrayReader
from audiotok.store.versions import Store

TokensAndCodec = tuple[Any, dict[str, Any]]  # the tokens, and what was recorded of their codec


def _in_store(store: str, which: str, number: int | None) -> TokensAndCodec:
    version = Store(store).version(number)
    if not (tokens := version.column("tokens")):
        raise AudiotokError(f"Version {version.number} of {store} was made without the codec stage.")
    for index, clip in enumerate(version.rows("clips", ["id", "name", f"{tokens.stage}_at"])):
        if which in (clip["id"], clip["name"], str(index)):
            return ArrayReader(version).of(clip, tokens.name), version.stages[tokens.stage]
    raise AudiotokError(f"Version {version.number} of {store} has no clip with the id, name or index '{which}'.")


def _in_dpo(folder: str, which: str, split: str | None) -> TokensAndCodec:
    pairs = open_pairs(folder, split)
    if not which.isdecimal() or int(which) >= 2 * len(pairs):
        raise AudiotokError(f"{folder} has the rows 0 to {2 * len(pairs) - 1}, and no row '{which}'.")
    pair, is_chosen = divmod(int(which), 2)
    models = pairs.layout["models"]
    made_by = models.get(pairs.layout.get("codec")) or next(it for it in models.values() if "codebook_sizes" in it)
    return pairs[pair]["chosen" if is_chosen else "rejected"], made_by


def decode_stored(
    source: str, which: str, model: str | None, version: int | None, split: str | None
) -> tuple[Samples, int]:
    """Decode a clip of a store, or a row of a `dpo` export. Gives the samples and their rate."""
    is_export = files.path_type(f"{files.absolute(source)}/layout.json")
    tokens, made_by = _in_dpo(source, which, split or "train") if is_export else _in_store(source, which, version)
    codec = load_codec(model, tokens.shape[1]) if model else load_recorded_codec(made_by)
    return codec.decode(tokens), codec.geometry.sample_rate_hz
