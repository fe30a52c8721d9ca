"""What a version records of its stages' columns. The reader, the exports and the report go by this alone."""

from dataclasses import dataclass

import pyarrow as pa

from audiotok.io.array_cells import is_array


@dataclass(frozen=True)
class Column:
    name: str  # as users see it
    stage: str
    field: str  # its name in the stage's shards
    type: str  # "array", which stays in the shards, or Arrow's name for a value that the version holds itself
    per_caption: bool = False
    varying: int = 0  # how many of the first dimensions of a clip's array differ from clip to clip
    lengths: str = ""  # the column that says how much of each array is not padding
    title: str = ""  # in the report
    better: str = ""  # of a score: "higher" or "lower"
    optional: bool = False  # a `where` on it lets through a clip that has none

    @property
    def is_array(self) -> bool:
        return self.type == "array"

    @property
    def is_number(self) -> bool:
        return self.type.startswith(("int", "double", "float"))

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.list_(pa.type_for_alias(self.type)) if self.per_caption else pa.type_for_alias(self.type)

    @property
    def in_records(self) -> str:
        """Its name beside a record's own columns, with which it must not clash."""
        return f"stage_{self.name}"


def columns_from_schema(stage: str, schema: pa.Schema, prefix: str, per_caption: bool) -> list[Column]:
    columns = []
    for field in schema:
        about = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
        if "hidden" not in about:
            lengths = about.get("lengths", "")
            varying = int(about.get("varying", 0)) + per_caption + bool(lengths) if is_array(field) else 0
            kind = "array" if is_array(field) else str(field.type)
            details = per_caption, varying, lengths and prefix + lengths, "" if prefix else about.get("title", "")
            score = about.get("better", ""), bool(about.get("optional"))
            columns.append(Column(prefix + field.name, stage, field.name, kind, *details, *score))
    return columns


# The first release recorded none, since these were the only ones.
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
    """The column of that very name, or else the first that a stage under another name gives for it."""
    return min((it for it in columns if it.field == field), key=lambda it: it.name != field, default=None)
