"""The figure on a run's page climbs with the work that is really left."""

from itertools import pairwise

import pytest

from audiotok.pipeline.run_options import parse_step_names
from audiotok.runtime.progress import Progress
from tests.support.corpus import spoken


@pytest.fixture
def shares(monkeypatch):
    """Return the share that is done after each report of the codec's work."""
    seen, add = [], Progress.add

    def recording(progress, stage, **counts):
        add(progress, stage, **counts)
        if stage == "codec" and (counts.get("seen") or counts.get("finished")):
            seen.append(progress.fraction_done())

    monkeypatch.setattr(Progress, "add", recording)
    return seen


def assert_climbs(shares):
    assert shares[0] < 0.6
    assert all(0 <= after - before < 0.3 for before, after in pairwise(shares))
    assert shares[-2] < shares[-1] == pytest.approx(1)


@pytest.mark.parametrize("stored_clips", [0, 24, 16])
@pytest.mark.slow
def test_progress_climbs_through_the_codec_whatever_the_store_has(corpus, tiny_mimi, shares, monkeypatch, stored_clips):
    monkeypatch.setattr("audiotok.ingest.partitions.FIRST_RECORDS", 4)
    stages = {"codec": {"model": tiny_mimi}}
    if stored_clips:  # of all clips the probe's results, or of the first ones the codec's too
        corpus.captioned(stored_clips)
        corpus.run(stages={} if stored_clips == 24 else stages)
    corpus.captioned(24)
    shares.clear()
    corpus.run(stages=stages)
    assert_climbs(shares)


def test_progress_climbs_through_the_clips_of_recordings(corpus, tiny_mimi, shares, monkeypatch):
    monkeypatch.setattr("audiotok.ingest.partitions.FIRST_RECORDS", 1)
    for name in "abc":
        corpus.clip(f"raw/{name}.wav", samples=spoken(4, name=name))
    corpus.run(sources=[{"audio": "raw", "window_seconds": 1}], stages={"codec": {"model": tiny_mimi}})
    assert_climbs(shares)


def test_recompute_is_read_as_people_type_it():
    assert (
        parse_step_names([" codec, mel", "", "probe "])
        == parse_step_names("codec mel,probe")
        == ["codec", "mel", "probe"]
    )
