"""Compute a checksum of a table's values, which does not depend on its batch sizes or its layout in memory."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.digests import digest_of


class Checksum:
    """A running checksum of a table. Call `add` with each batch in order, and then `str()` for the result.

    Each column's values, lengths and null mask go into separate hashes. So it makes no difference where one batch ends
    and the next begins.
    """

    def __init__(self) -> None:
        # A running SHA-256 for each label, such as "caption", "caption lengths" and "caption valid".
        self._hash_by_label: dict[str, Any] = defaultdict(hashlib.sha256)

    def add(self, batch: pa.RecordBatch) -> None:
        """Add a batch of rows, except for the columns whose names end in `_at`.

        Those columns say in which file a computed result, such as a clip's tokens, is stored. Two runs that make the
        same dataset at the same time write different files, and they must still get the same checksum.
        """
        for name in batch.schema.names:
            if not name.endswith("_at"):
                self._add_column(name, batch[name])

    def _add_column(self, name: str, column: pa.Array) -> None:
        """Hash the column's null mask, and then its non-null values. Structs and lists are hashed recursively."""
        if column.null_count:
            is_valid = np.asarray(column.is_valid())
            column = column.drop_null()
        else:
            is_valid = np.ones(len(column), bool)
        self._hash_by_label[f"{name} valid"].update(is_valid)
        if not len(column):
            return

        if pa.types.is_struct(column.type):
            for field, child in zip(column.type, column.flatten(), strict=True):
                self._add_column(f"{name}.{field.name}", child)
        elif pa.types.is_list(column.type):
            self._hash_by_label[f"{name} lengths"].update(pc.list_value_length(column).to_numpy())
            items = column.flatten()
            if len(items):
                self._add_column(f"{name}[]", items)
        elif column.type in (pa.string(), pa.binary()):
            # Arrow keeps all the strings end to end in one buffer, with an int32 offset for each boundary.
            _, offsets_buffer, content = column.buffers()
            offsets = np.frombuffer(offsets_buffer, np.int32, count=len(column) + 1, offset=4 * column.offset)
            self._hash_by_label[f"{name} lengths"].update(np.diff(offsets))
            self._hash_by_label[name].update(content[offsets[0] : offsets[-1]])
        else:
            self._hash_by_label[name].update(column.to_numpy(zero_copy_only=False))

    def __str__(self) -> str:
        """Return the checksum of all the rows that were added, in hex."""
        return digest_of({label: sha256.hexdigest() for label, sha256 in self._hash_by_label.items()})
