"""Remember which shards `--recompute` wrote, so that losing one does not bring back the results that it replaced.

A *shard* is an immutable Parquet file of one stage's results. Its name starts with the id of its run, so names sort by
time. A replaced result stays in its old shard, and is hidden only by the newer result. If the newer shard is lost,
nothing says which results it hid. Then none of the stage's older results can be trusted.

A *marker* is an empty JSON file beside a shard that `--recompute` wrote. Only its name matters.
"""

from collections.abc import Container, Iterable, Sequence

from audiotok.io import files

MARKER_SUFFIX = ".recomputed"


def mark_as_recomputed(shard_uri: str) -> None:
    files.write_json(shard_uri + MARKER_SUFFIX, {})


def distrust_results_before(run_id: str, folder: str) -> None:
    """Make later runs ignore all the results in a stage's folder that are older than this run.

    This writes the marker of a shard that never existed, which has the same effect as a lost one.
    """
    mark_as_recomputed(f"{folder}/{run_id}-all")


def oldest_trusted_run(file_names: Iterable[str], intact_shards: Container[str]) -> str:
    """Return the start time of the last run that lost a recomputed shard, as in a run's id, or "" if none did.

    `file_names` is the listing of one stage's folder. A shard whose name sorts before this time is not trusted.
    """
    marked_shards = (name.removesuffix(MARKER_SUFFIX) for name in file_names if name.endswith(MARKER_SUFFIX))
    last_lost_shard = max((name for name in marked_shards if name not in intact_shards), default="")
    return last_lost_shard.partition("-")[0]


def existing_markers(shard_uris: Sequence[str]) -> list[str]:
    """Return the URIs of the markers of those shards that have one."""
    folders = {uri.rpartition("/")[0] for uri in shard_uris}
    listed_uris = {f"{folder}/{name}" for folder in folders for name in files.list_names(folder)}
    return sorted(listed_uris & {uri + MARKER_SUFFIX for uri in shard_uris})
