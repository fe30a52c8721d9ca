"""A WebDataset shard: a tar whose neighbouring members share a key. The audio stays where it is."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from audiotok.errors import BadInput
from audiotok.ingest.cells import MEDIA_SUFFIXES, EmbeddedAudio, Row, TableKind, malformed_row
from audiotok.ingest.formats.json_tables import parse_json
from audiotok.ingest.formats.row_stream import ReadOptions, Rows, RowStream, peek_head, unique_keys, valid_rows
from audiotok.ingest.formats.text_files import text_codec_name
from audiotok.io import archives
from audiotok.io.archives import tars
from audiotok.io.archives.members import ArchiveMember, TruncatedArchive

_KEY = re.compile(r"(?:.*/)?[^.]*", re.DOTALL)  # up to the first dot of the base name
_TEXTS = (".json", ".txt", ".lab", ".cls")

SampleMembers = list[tuple[ArchiveMember, bytes | None]]


@contextmanager
def open_shard(uri: str, hints: ReadOptions) -> Iterator[RowStream]:
    with archives.open_archive(uri) as tar:
        head, rows = peek_head(_rows(tar, uri, text_codec_name(hints.encoding)))
        sample = [{"audio": EmbeddedAudio("", "")}, *valid_rows(head)]
        embedded = unique_keys({key: it for key, it in row.items() if isinstance(it, EmbeddedAudio)} for row in sample)
        yield RowStream(unique_keys(sample), rows, embedded, kind=TableKind.SHARD, sample=sample[1:])


def _key(name: str) -> str:
    found = _KEY.match(name)
    return found[0] if found else name


def _rows(tar: BinaryIO, uri: str, encoding: str) -> Rows:
    key, sample = "", SampleMembers()
    try:
        for member, content in tars.walk(tar, lambda name: name.lower().endswith(_TEXTS)):
            if (its_key := _key(member.name)) != key and sample:
                yield _row(key, sample, uri, encoding)
                sample = []
            key = its_key
            sample.append((member, content))
    except TruncatedArchive as cut:
        if sample and _key(cut.name) != key:
            yield _row(key, sample, uri, encoding)
        yield BadInput(cut.error.reason, f"{uri}: {cut.error.detail}")
    else:
        yield from [_row(key, sample, uri, encoding)] if sample else ()


def _row(key: str, sample: SampleMembers, uri: str, encoding: str) -> Row | BadInput:
    """The keys of its JSON, and each other text under its suffix. Several sounds go by their suffixes too."""
    row: Row = {}
    sounds: Row = {}
    for member, content in sample:
        name, suffix = member.name, member.name[len(key) + 1 :]
        if name.lower().endswith(MEDIA_SUFFIXES):
            sounds[suffix] = (
                BadInput(member.error.reason, f"{name}: {member.error.detail}")
                if member.error
                else EmbeddedAudio(name, member.cell)
            )
        elif name.lower().endswith(_TEXTS):
            if isinstance(value := _value(member, content, encoding), BadInput):
                return BadInput(value.reason, f"{uri}/{name}: {value.detail}")
            row |= value if isinstance(value, dict) else {suffix: value}
    if not sounds:
        return BadInput("missing_audio", f"{uri} has no audio beside {sample[0][0].name}")
    if "text" not in row and (text := next((it for it in ("txt", "normalized.txt", "lab") if it in row), None)):
        row["text"] = row.pop(text)
    if len(sounds) == 1:
        return row | {"audio": sounds.popitem()[1]}
    return (
        row | sounds | {"audio": malformed_row(f"{key} has several sounds. Set columns.audio to one of {list(sounds)}")}
    )


def _value(member: ArchiveMember, content: bytes | None, encoding: str) -> object:
    if content is None or member.error:
        return member.error or malformed_row(f"it is past the limit of {tars.MAX_READ_BYTES:,} bytes")
    try:
        text = content.decode(encoding)
    except UnicodeError:
        return malformed_row(
            f"it is not {encoding.removesuffix('-sig')} text. Set the source's `encoding` in the recipe"
        )
    return parse_json(text) if member.name.lower().endswith(".json") else text.strip()
