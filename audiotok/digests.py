"""The digests that name content: the first 128 bits of SHA-256, in hex."""

import hashlib
import json

from audiotok import files

HEX_DIGITS = 32


def digest_of(*parts: object) -> str:
    """Digest JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:HEX_DIGITS]


def digest_file(uri: str) -> str:
    with files.reading(uri) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HEX_DIGITS]
