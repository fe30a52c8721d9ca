"""Hash files and values. A *digest* is the first 128 bits of a SHA-256 hash, written in hex."""

import hashlib
import json
from collections.abc import Callable
from typing import BinaryIO

from audiotok.io import files

HEX_DIGITS = 32
READ_BYTES = 512 << 10  # Not larger, because each read allocates this much memory however short the file is.


def digest_of(*values: object) -> str:
    """Return the digest of JSON-serialisable values. The order of a dict's keys makes no difference."""
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:HEX_DIGITS]


def digest_file(uri: str) -> str:
    """Return the digest of a local or remote file's content."""
    with files.open_read(uri) as file:
        return digest_stream(file)


def digest_stream(file: BinaryIO, on_block: Callable[[bytes], object] | None = None) -> str:
    """Return the digest of the rest of an open file. `on_block` gets each block that is read, to make a copy."""
    sha256 = hashlib.sha256()
    while block := file.read(READ_BYTES):
        sha256.update(block)
        if on_block is not None:
            on_block(block)
    return sha256.hexdigest()[:HEX_DIGITS]


def hash_to_fraction(salt: str, name: str) -> float:
    """Map a name to a pseudo-random number in [0, 1) that is the same in every run and on every machine.

    Different salts give independent numbers for the same name.
    """
    md5 = hashlib.md5(f"{salt}:{name}".encode(), usedforsecurity=False)
    return int(md5.hexdigest()[:13], 16) / 16**13  # 13 hex digits are 52 bits, which a float holds exactly.
