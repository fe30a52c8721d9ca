"""A WebDataset shard: a tar whose neighbouring members share a key. The audio stays where it is."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from audiotok.errors import BadInput
from audiotok.ingest.cells import MEDIA_SUFFIXES, Embedded, Kind, Row, malformed
from audiotok.ingest.formats.base import Hints, Rows, Table, keys_in, peeked, sound_rows
from audiotok.ingest.formats.objects import json_value
from audiotok.ingest.formats.text import codec_for
from audiotok.io import archives
from audiotok.io.archives import tars
from audiotok.io.archives.members import Cut, Member

_KEY = re.compile(r"(?:.*/)?[^.]*", re.DOTALL)  # up to the first dot of the base name
_TEXTS = (".json", ".txt", ".lab", ".cls")

Sample = list[tuple[Member, bytes | None]]


@contextmanager
def open_shard(uri: str, hints: Hints) -> Iterator[Table]:
    with archives.opened(uri) as tar:
        head, rows = peeked(_rows(tar, uri, codec_for(hints.encoding)))
        sample = [{"audio": Embedded("", "")}, *sound_rows(head)]
        embedded = keys_in({key: it for key, it in row.items() if isinstance(it, Embedded)} for row in sample)
        yield Table(keys_in(sample), rows, embedded, kind=Kind.SHARD, sample=sample[1:])


def _key(name: str) -> str:
    found = _KEY.match(name)
    return found[0] if found else name


def _rows(tar: BinaryIO, uri: str, encoding: str) -> Rows:
    key, sample = "", Sample()
    try:
        for member, content in tars.walk(tar, lambda name: name.lower().endswith(_TEXTS)):
            if (its_key := _key(member.name)) != key and sample:
                yield _row(key, sample, uri, encoding)
                sample = []
            key = its_key
            sample.append((member, content))
    except Cut as cut:
        if sample and _key(cut.name) != key:
            yield _row(key, sample, uri, encoding)
        yield BadInput(cut.fault.reason, f"{uri}: {cut.fault.detail}")
    else:
        yield from [_row(key, sample, uri, encoding)] if sample else ()


def _row(key: str, sample: Sample, uri: str, encoding: str) -> Row | BadInput:
    """The keys of its JSON, and each other text under its suffix. Several sounds go by their suffixes too."""
    row: Row = {}
    sounds: Row = {}
    for member, content in sample:
        name, suffix = member.name, member.name[len(key) + 1 :]
        if name.lower().endswith(MEDIA_SUFFIXES):
            sounds[suffix] = (
                BadInput(member.fault.reason, f"{name}: {member.fault.detail}")
                if member.fault
                else Embedded(name, member.cell)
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
    return row | sounds | {"audio": malformed(f"{key} has several sounds. Set columns.audio to one of {list(sounds)}")}


def _value(member: Member, content: bytes | None, encoding: str) -> object:
    if content is None or member.fault:
        return member.fault or malformed(f"it is past the limit of {tars.MAX_READ_BYTES:,} bytes")
    try:
        text = content.decode(encoding)
    except UnicodeError:
        return malformed(f"it is not {encoding.removesuffix('-sig')} text. Set the source's `encoding` in the recipe")
    return json_value(text) if member.name.lower().endswith(".json") else text.strip()
