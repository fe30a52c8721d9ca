"""Read one round of a run's sources, and get the round's partitions ready for the probe.

Most corpora are read in one round. Shards that contain their own audio take several.
"""

from dataclasses import replace

from audiotok.ingest.read_sources import IngestRound, ingest
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.split_partitions import split_to_fit_audio_cache


def read_round(run: Run, config: RunConfig, previous: IngestRound | None) -> IngestRound:
    """Ingest the first round, or the one after `previous`, in partitions that fit the decoded-audio cache."""
    ingest_config = run.with_shared_cache(config.ingest)
    ingest_config = replace(ingest_config, filters=run.with_shared_reads(ingest_config.filters))
    ingested = ingest(ingest_config, previous)
    ingested = split_to_fit_audio_cache(ingested, config.probe, run.runner)
    run.progress.set_total_records(ingested.ingest_totals.records)
    return ingested
