"""Read one round of a run's sources, and split it into partitions that are ready to be decoded.

A source is one input that the recipe lists, such as a table. A round is the portion of the sources that one call of
`ingest` reads. Most corpora are read in one round, but files that contain their own audio, such as WebDataset tars,
take several. A partition is a slice of the corpus that fits in memory.
"""

from dataclasses import replace

from audiotok.ingest.read_sources import IngestRound, ingest
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.split_partitions import split_to_fit_audio_cache


def read_round(run: Run, config: RunConfig, previous: IngestRound | None) -> IngestRound:
    """Ingest the first round, or the one after `previous`, in partitions that fit the decoded-audio cache.

    The progress display is also given the number of records that have been read so far.
    """
    # Let the run see which cached tables ingest uses, and which absent columns its filters try to read.
    ingest_config = run.with_shared_cache(config.ingest)
    ingest_config = replace(ingest_config, filters=run.with_shared_reads(ingest_config.filters))
    ingested = ingest(ingest_config, previous)
    ingested = split_to_fit_audio_cache(ingested, config.probe, run.runner)
    totals = ingested.ingest_totals
    run.progress.set_total_records(totals.records - totals.other_shards_records)
    return ingested
