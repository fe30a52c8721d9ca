"""Compute content keys, under which the results for a clip's audio are stored.

A content key is a hash of a file's bytes and of the part of that file that a clip uses. It does not depend on the
file's name, so a renamed or copied file is not encoded again. Changing these formulas invalidates every stored result.
"""

import pyarrow as pa

from audiotok.io.database import select_in_memory

# The first expression adds to the file's digest the part of the file that is used: the array's name for a file of
# tokens, or the start and end times for a span of audio. The second expression adds the channel, if one is selected.
_CONTENT_KEY_SQL = """
    CASE
        WHEN ready_made THEN md5(digest || ':' || coalesce(archive_key, ''))
        WHEN start_s IS NOT NULL THEN md5(digest || printf('@%.9f-%.9f', start_s, coalesce(end_s, 0)))
        ELSE digest
    END AS span_key,
    if(channel IS NULL, span_key, md5(span_key || '#' || channel)) AS content"""
_REPAIRED_KEY_SQL = "if(repair IS NULL, content, md5(content || ' repaired'))"


def compute_content_keys(records: pa.Table) -> pa.ChunkedArray:
    """Return the content key of each row, assuming that its file needs no repair.

    `records` must have these columns:

    - `digest` is the hash of the file's bytes.
    - `start_s` and `end_s` are the clip's times in seconds, or null for the whole file.
    - `channel` is the index of the clip's channel, or null for the mix of all channels.
    - `ready_made` is True if the file holds tokens and not audio. Then `archive_key` may name an array inside it.
    """
    return select_in_memory(_CONTENT_KEY_SQL, records)["content"]


def apply_repairs_to_keys(keys: pa.ChunkedArray, repairs: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the keys, with a new key wherever `repairs` is not null, which means that the decoder repaired the file.

    The first release decoded different samples from such a file, and stored those results under the plain key.

    `repairs` has one value for each key: a description of the repair, or null.
    """
    return select_in_memory(_REPAIRED_KEY_SQL, pa.table({"content": keys, "repair": repairs}))[0]


def possible_content_keys(records: pa.Table) -> list[tuple[str, str]]:
    """Return two keys for each row: the key if its file needs no repair, and the key if it does.

    `records` must have the columns that `compute_content_keys` lists.
    """
    plain_keys = compute_content_keys(records)
    repaired_keys = apply_repairs_to_keys(plain_keys, repairs=pa.repeat("any repair", len(records)))
    return list(zip(plain_keys.to_pylist(), repaired_keys.to_pylist(), strict=True))
