"""The digests that name content: the first 128 bits of SHA-256, in hex."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from audiotok.io import files

HEX_DIGITS = 32
READ_BYTES = 512 << 10  # each read asks the system for that much memory, however short the file


def digest_of(*parts: object) -> str:
    """Digest JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:HEX_DIGITS]


def digest_file(uri: str) -> str:
    with files.open_read(uri) as file:
        return digest_stream(file)


def digest_stream(file: BinaryIO, on_block: Callable[[bytes], object] = len) -> str:
    digest = hashlib.sha256()
    for block in iter(partial(file.read, READ_BYTES), b""):
        digest.update(block)
        on_block(block)
    return digest.hexdigest()[:HEX_DIGITS]


def hash_to_fraction(purpose: str, name: str) -> float:
    """Draw a number in [0, 1) from a name, the same on every run and machine."""
    return int(hashlib.md5(f"{purpose}:{name}".encode(), usedforsecurity=False).hexdigest()[:13], 16) / 16**13
