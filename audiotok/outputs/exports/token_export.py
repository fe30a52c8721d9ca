"""What the exports of tokens share: which codec's they take."""

from collections.abc import Iterator, Sequence
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.outputs.exports.base import Export, StageDescriptions
from audiotok.recipe import Name
from audiotok.store.versions import Version

SIDES = ("rejected", "chosen")


class TokenExport(Export):
    codec: Name | None = None  # a name in the recipe's `stages`

    @property
    def takes_pairs(self) -> bool:
        return False

    def lack(self, contents: set[str]) -> str | None:
        if self.takes_pairs:
            return None if "pairs" in contents and {"codec", "tokens"} & contents else "`pairs` and the codec stage"
        return None if {"clips", "codec"} <= contents else "`sources` and the codec stage"

    def codec_among(self, stages: StageDescriptions) -> str:
        """The stage that it names, or else the one that is named for its kind, or else the first."""
        codecs = [name for name, stage in stages.items() if "codec" in stage and "codebook_sizes" in stage]
        if not codecs or self.codec not in (None, *codecs):
            raise AudiotokError(
                f"The {self.format} export takes the tokens of the stage `{self.codec or 'codec'}`, "
                f"and there is no such codec (found: {', '.join(codecs) or 'none'})."
            )
        return self.codec or min(codecs, key=lambda name: (name != "codec", name))

    def check(self, stages: StageDescriptions) -> None:
        if self.codec:
            self.codec_among(stages)

    def identity(self, version: Version) -> dict[str, Any]:
        identity = super().identity(version)
        if not self.codec:  # so that a folder from before there was such an option is not written again
            del identity["options"]["codec"]
        return identity

    def codec_of_pairs(self, version: Version) -> str:
        pairing = version.manifest["pairing"]
        if self.codec not in (None, pairing["tokens"], *pairing.get("more_tokens", ())):
            raise AudiotokError(
                f"The pairs of version {version.number} have no tokens of `{self.codec}`. "
                "Put this export in the recipe and run it, so that they are encoded."
            )
        return self.codec or pairing["tokens"]


def read_pairs_with_tokens(version: Version, codec: str, fields: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """Each has its `split` and its two sides. A side has the `frames` of that codec, and `at`, where its tokens lie.

    With `fields`, a side has only those of its others.
    """
    more = "" if codec == version.manifest["pairing"]["tokens"] else f"_{codec}"
    places = [f"{side}{more}_{part}" for side in SIDES for part in ("at", "frames")[: 1 + bool(more)]]
    for pair in version.rows(
        "pairs", ["split", *([f"{side}.{it}" for side in SIDES for it in fields] or SIDES), *places]
    ):
        for side in SIDES:
            frames = pair.get(f"{side}{more}_frames", pair[side]["frames"])
            pair[side] |= {"at": pair[f"{side}{more}_at"], "frames": frames}
        yield pair


def describe_codec(stage: dict[str, Any]) -> str:
    sizes = stage["codebook_sizes"]
    kind = f"{stage['codec'][0]} at {stage['sample_rate_hz']} Hz" if "codec" in stage else "made elsewhere"
    return f"{kind}, with {len(sizes)} codebooks of {max(sizes)}"
