"""Describe the columns that stages add to a dataset, such as `tokens` or `clap_score`.

A version's manifest records these descriptions. The dataset reader, the exports and the report rely only on them, and
never on the stages' code.

A stage is a computation that runs on every clip, such as a codec. A version is one published state of a dataset, and
its manifest is the JSON file that describes it.
"""

from dataclasses import dataclass

import pyarrow as pa

from audiotok.io.array_cells import is_array


@dataclass(frozen=True)
class Column:
    """The description of one column that a stage computes. Its fields are written to manifests under these names."""

    name: str  # the name that users see
    stage: str
    field: str  # the column's name in the stage's shards (its files of results)
    type: str  # "array" for arrays, which stay in the shards; otherwise the Arrow type of a value in the clips table
    per_caption: bool = False  # a clip has one value for each of its captions
    varying: int = 0  # how many leading dimensions of a clip's array differ in size from clip to clip
    lengths: str = ""  # the name of the column that gives each array's length without padding
    title: str = ""  # the heading in the report
    better: str = ""  # "higher" or "lower" if the column is a score
    optional: bool = False  # a `where` filter on this column accepts a clip that has no value

    @property
    def is_array(self) -> bool:
        return self.type == "array"

    @property
    def is_number(self) -> bool:
        return self.type.startswith(("int", "double", "float"))

    @property
    def arrow_type(self) -> pa.DataType:
        """Return the Arrow type of a clip's cell, for a column that is not an array."""
        value_type = pa.type_for_alias(self.type)
        return pa.list_(value_type) if self.per_caption else value_type

    @property
    def in_records(self) -> str:
        """Return the column's name in a run's working tables, where a prefix keeps it apart from built-in columns."""
        return f"stage_{self.name}"


def columns_from_schema(stage: str, schema: pa.Schema, prefix: str, per_caption: bool) -> list[Column]:
    """Describe each field of a stage's result schema as a `Column`, except the fields that are marked as hidden.

    `prefix` is put before each column's name. It is not empty when the recipe gives the stage a name of its own.
    A field's Arrow metadata may set "hidden", "varying", "lengths", "title", "better" and "optional". The last five
    have the meanings of the `Column` attributes of the same names.
    """
    columns = []
    for field in schema:
        metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
        if "hidden" in metadata:
            continue
        lengths_field = metadata.get("lengths", "")
        columns.append(
            Column(
                name=prefix + field.name,
                stage=stage,
                field=field.name,
                type="array" if is_array(field) else str(field.type),
                per_caption=per_caption,
                varying=_count_varying_dimensions(metadata, per_caption) if is_array(field) else 0,
                lengths=prefix + lengths_field if lengths_field else "",
                title="" if prefix else metadata.get("title", ""),
                better=metadata.get("better", ""),
                optional=bool(metadata.get("optional")),
            )
        )
    return columns


def _count_varying_dimensions(metadata: dict[str, str], per_caption: bool) -> int:
    """Return how many leading dimensions of an array column differ in size from clip to clip.

    `metadata` is the Arrow metadata of the stage's field. Its "varying" is the count for one stored array. For example,
    tokens of shape [frames, codebooks] give 1, and text embeddings of shape [captions, text tokens, width] give 2.
    """
    count = int(metadata.get("varying", 0))
    if per_caption:  # the arrays are stacked along a new first axis, with one item for each caption
        count += 1
    if metadata.get("lengths"):  # the padding is removed, so the length varies too
        count += 1
    return count


# The first release's manifests describe no columns, because these were the only possible columns.
LEGACY_COLUMNS = (
    Column("mel", "mel", "mel", "array"),
    Column("tokens", "codec", "tokens", "array", varying=1),
    Column("text_tokens", "clap", "text_tokens", "int32", per_caption=True),
    Column("text_seq", "clap", "text_seq", "array", per_caption=True, varying=2, lengths="text_tokens"),
    Column("text_pool", "clap", "text_pool", "array", per_caption=True, varying=1),
    Column("audio_embedding", "clap_audio", "audio_embedding", "array"),
    Column("clap_score", "clap_score", "clap_score", "double", per_caption=True, title="CLAP score"),
)


def find_column(columns: list[Column], field: str) -> Column | None:
    """Return the column that holds a stage's output `field`, or None if no stage computes that field.

    A column that is itself named `field` is preferred. Otherwise the first prefixed one is used, such as `snac_tokens`.
    """
    candidates = [column for column in columns if column.field == field]
    for column in candidates:
        if column.name == field:
            return column
    return candidates[0] if candidates else None
