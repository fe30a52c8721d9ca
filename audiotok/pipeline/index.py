"""What a stage has stored, as a table of the workspace: `stored_STAGE`, with the newest result for each key."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.io.parquet import read_batches
from audiotok.stages.base import Stage
from audiotok.store.shards import SHARD_NAME, index_schema, index_shard


def results_folder(stage: Stage[Any]) -> str:
    return f"results/{stage.name}-{stage.fingerprint}"


class Index:
    """The shards are the truth. The saved index only spares opening each one, and is mended against their listing."""

    def __init__(self, db: Database, store: str, stage: Stage[Any]) -> None:
        self.table = f"stored_{stage.name}"
        self.folder = f"{store}/{results_folder(stage)}"
        self.uri = f"{store}/cache/index-{stage.name}-{stage.fingerprint}.parquet"
        self._db = db
        self._schema = index_schema(stage.schema)
        listed = set(filter(SHARD_NAME.fullmatch, files.names(self.folder)))
        self.shards = self._saved_shards()
        if not self.shards <= listed:
            self.shards = set()
        self.is_saved = self.shards == listed and files.kind(self.uri) is not None
        db.load(self.table, self._schema, read_batches(self.uri) if self.shards else [])
        if unknown := sorted(listed - self.shards):
            self.add(index_shard(f"{self.folder}/{name}", stage.schema) for name in unknown)

    def _saved_shards(self) -> set[str]:
        try:
            with files.reading(self.uri) as file:
                return set(json.loads(pq.read_metadata(file).metadata[b"shards"]))
        except (FileNotFoundError, pa.ArrowInvalid):
            return set()

    def add(self, tables: Iterable[pa.Table]) -> None:
        self._db.load("arrived", self._schema, (batch for table in tables for batch in table.to_batches()))
        # A shard's name starts with its run's time.
        self._db.rows(f"""
            DELETE FROM {self.table} old USING arrived WHERE old.key = arrived.key AND old.shard <= arrived.shard;
            INSERT INTO {self.table} SELECT * FROM arrived ANTI JOIN {self.table} USING (key)
            QUALIFY shard = max(shard) OVER (PARTITION BY key)""")
        self.shards.update(shard for (shard,) in self._db.rows("SELECT DISTINCT shard FROM arrived"))
        self.is_saved = False

    @property
    def key(self) -> str:
        return digest_of(self.uri, sorted(self.shards))

    def save(self) -> str:
        self._db.save(f"FROM {self.table}", self.uri, {"shards": json.dumps(sorted(self.shards))})
        self.is_saved = True
        return self.uri
