"""Read one round of a run's sources, and get its partitions ready for the probe."""

from audiotok.ingest.read_sources import IngestRound, ingest
from audiotok.pipeline.run import Run
from audiotok.pipeline.split_partitions import split_to_fit_audio_cache


def read_round(run: Run, previous: IngestRound | None) -> IngestRound:
    ingested = ingest(run.ingest_config, previous)
    ingested = split_to_fit_audio_cache(ingested, run.probe_config, run.runner)
    run.progress.set_total_records(ingested.reading.records)
    return ingested
