"""The base class of exports that write codec tokens, and the functions that they share.

A recipe may have several codec stages, so these exports must choose one. A pair is a preference pair, which has two
sides: a chosen clip and a rejected clip. A version's tables do not hold tokens, but only their location in the store,
in columns whose names end in `_at`.

A version is one immutable snapshot of a dataset, and its manifest is the JSON file that describes it. The store is the
folder that keeps a dataset's versions and arrays. A stage is a computation that runs on every clip, such as a codec.
Ready-made tokens are tokens that the user supplied with the pairs, in place of audio. The main codec is the one whose
tokens the pairs have by default.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.outputs.exports.base import Export, StageDescriptions
from audiotok.recipe import Name
from audiotok.store.versions import Version

SIDES = ("rejected", "chosen")


class TokenExport(Export):
    """An export that writes the tokens of one codec, either for each clip or for each preference pair."""

    codec: Name | None = None  # the codec's name in the recipe's `stages`

    @property
    def takes_pairs(self) -> bool:
        """Return True if the export writes preference pairs, and False if it writes clips."""
        return False

    @property
    def takes_clips(self) -> bool:
        return not self.takes_pairs

    def lack(self, contents: set[str]) -> str | None:
        """Return a phrase that names what the export needs and the recipe lacks, or None if nothing is missing.

        `contents` names what the recipe produces, such as "clips", "pairs", "codec", or "tokens" for ready-made tokens.
        """
        if self.takes_pairs:
            has_tokens = "codec" in contents or "tokens" in contents
            return None if "pairs" in contents and has_tokens else "`pairs` and the codec stage"
        return None if "clips" in contents and "codec" in contents else "`sources` and the codec stage"

    def codec_among(self, stages: StageDescriptions) -> str:
        """Return the name of the codec stage whose tokens to export.

        That is the `codec` option if it is set, or else the stage named "codec", or else the first alphabetically.
        """
        # Ready-made tokens have `codebook_sizes` too, but no `codec`.
        codec_stages = [name for name, stage in stages.items() if "codec" in stage and "codebook_sizes" in stage]
        is_unknown = self.codec is not None and self.codec not in codec_stages
        if not codec_stages or is_unknown:
            codec_list = ", ".join(codec_stages) or "none"
            raise AudiotokError(
                f"The {self.format} export takes the tokens of the stage `{self.codec or 'codec'}`, "
                f"and there is no such codec (found: {codec_list})."
            )
        if self.codec:
            return self.codec
        return "codec" if "codec" in codec_stages else min(codec_stages)

    def check(self, stages: StageDescriptions) -> None:
        """Raise if the `codec` option does not name a codec stage."""
        if self.codec:
            self.codec_among(stages)

    def identity(self, version: Version) -> dict[str, Any]:
        """Return everything that the output depends on, leaving out the `codec` option if it is not set.

        Folders that audiotok 0.1 wrote do not record that option. Leaving it out lets them still count as up to date.
        """
        identity = super().identity(version)
        if not self.codec:
            del identity["options"]["codec"]
        return identity

    def codec_of_pairs(self, version: Version) -> str:
        """Return the name of the stage whose tokens to export for the version's pairs.

        That is the `codec` option, or else the main codec. Raise if the pairs were not encoded with the chosen codec.
        """
        pairing = version.manifest["pairing"]
        main_codec: str = pairing["tokens"]
        other_codecs = pairing.get("more_tokens", ())
        if self.codec is None:
            return main_codec
        if self.codec != main_codec and self.codec not in other_codecs:
            raise AudiotokError(
                f"The pairs of version {version.number} have no tokens of `{self.codec}`. "
                "Put this export in the recipe and run it, so that they are encoded."
            )
        return self.codec


def read_pairs_with_tokens(version: Version, codec: str, fields: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield each preference pair as a dict with its `split` and its sides, `rejected` and `chosen`.

    Each side is a dict of its clip's fields. In it, `at` is the location of this codec's tokens in the store, and
    `frames` is their length. If `fields` is given, only those fields of a side are read. They must include "frames".
    """
    # For the main codec, `SIDE_at` has the location and the side itself has the frames.
    # Every other codec has the two columns `SIDE_CODEC_at` and `SIDE_CODEC_frames`.
    is_main_codec = codec == version.manifest["pairing"]["tokens"]
    column_prefix_by_side = {side: side if is_main_codec else f"{side}_{codec}" for side in SIDES}

    columns = ["split"]
    if fields:
        columns += [f"{side}.{field}" for side in SIDES for field in fields]
    else:
        columns += SIDES
    for prefix in column_prefix_by_side.values():
        columns.append(f"{prefix}_at")
        if not is_main_codec:
            columns.append(f"{prefix}_frames")

    for pair in version.rows("pairs", columns):
        for side, prefix in column_prefix_by_side.items():
            frames = pair.get(f"{prefix}_frames", pair[side]["frames"])
            pair[side] |= {"at": pair[f"{prefix}_at"], "frames": frames}
        yield pair


def describe_codec(stage: dict[str, Any]) -> str:
    """Return a phrase for error messages, such as "mimi at 24000 Hz, with 8 codebooks of 2048"."""
    sizes = stage["codebook_sizes"]
    # `codec` is [kind, revision]. Ready-made tokens do not have that key.
    origin = f"{stage['codec'][0]} at {stage['sample_rate_hz']} Hz" if "codec" in stage else "made elsewhere"
    return f"{origin}, with {len(sizes)} codebooks of {max(sizes)}"
