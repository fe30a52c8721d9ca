"""Recordings are cut at their pauses, and segments are joined into clips."""

import math
import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import soundfile

import audiotok
from audiotok.models.speech.cutting import (
    DROP_COST,
    LONGEST_SILENCE_MS,
    SpeechSegment,
    join_into_clips,
    segments_from_vad,
)
from audiotok.models.speech.vad import Vad
from audiotok.pipeline.summary import summary_lines
from audiotok.runtime.stage_inputs import cpu_batches
from audiotok.stages.quality import DnsmosStage
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.corpus import cli, computed, plan, spoken
from tests.support.references import silero_segments


def raw(**cut):
    return [{"audio": "raw", "cut": cut}]


def spans(corpus):
    return [(clip["start_s"], clip["end_s"]) for clip in corpus.data()]


def test_speech_is_found_where_silero_s_own_loop_finds_it_wherever_the_blocks_end():
    samples = spoken(0, 1, 4, 0.3, 2, 3, 0.1, 2, 7, 0.6, 1.23)
    expected = silero_segments(samples)
    assert len(expected) >= 4
    for blocks in ([samples], np.array_split(samples, 37)):
        assert Vad().find_speech(blocks)[0].tolist() == expected


def test_recording_is_cut_in_its_pauses_and_every_second_is_accounted_for(corpus):
    corpus.clip("raw/talk.wav", samples=spoken(0, 1, 4, 1, 2, 0.3, 2, 4, 1, 4, 5))
    corpus.clip("raw/hum.wav", samples=0.1 * np.sin(np.arange(80_000) / 20))
    summary = corpus.run(sources=raw(min_seconds=3, max_seconds=8))
    np.testing.assert_allclose(spans(corpus), [(0.8, 5.2), (5.8, 10.5), (19.1, 24.3)], atol=0.1)
    assert summary["reasons"] == {"no_speech": 1, "too_short": 1}
    assert corpus.data().rejects()["audio"][1].startswith("talk.wav@14.")
    hum, talk = summary["cut"]["each"]
    assert (hum["silent"], hum["clips"], talk["clips"]) == (5, 0, 3)
    assert talk["kept"] == pytest.approx(sum(clip["seconds"] for clip in corpus.data()), abs=0.01)
    assert talk["too_short"] == pytest.approx(1.4, abs=0.15)
    assert talk["kept"] + talk["silent"] + talk["too_short"] == pytest.approx(24.3, abs=0.002)
    assert corpus.data().recordings().to_dict("records") == [hum, talk]
    assert ("recording", "hum.wav, 5.0 s: 0.0 s kept, 5.0 s silent, 0.0 s too short") in summary_lines(summary)


def test_speech_with_no_pause_is_cut_where_it_is_weakest_for_longer_than_a_consonant():
    strengths = np.full(344, 110, np.uint8)  # 11 s
    strengths[150], strengths[199:202] = 60, 80
    stretches = list(segments_from_vad(np.array([[0, 176_000]]), strengths, max_ms=8000))
    assert [it[:2] for it in join_into_clips(stretches, 3000, 8000)] == [(0, 6416), (6416, 11_000)]


@pytest.mark.parametrize("seed", range(20))
def test_each_stretch_is_in_one_piece_and_no_loss_could_have_been_joined(seed):
    rng = np.random.default_rng(seed)
    edges = np.cumsum(np.stack([rng.choice([0, 100, 900, 3000], 60), rng.integers(200, 9000, 60)], 1)).reshape(-1, 2)
    stretches = [SpeechSegment(int(a), int(b), rng.uniform(-1, 1), str(at)) for at, (a, b) in enumerate(edges)]
    cuts = join_into_clips(stretches, 3000, 8000)
    assert " ".join(it.text for it in cuts).split() == [it.text for it in stretches]
    assert all((3000 <= it.end - it.start <= 8000) == (it.reason is None) for it in cuts)
    for one, other in pairwise(cuts):
        if "too_short" in (one.reason, other.reason):
            assert other.end - one.start > 8000 or other.start - one.end > LONGEST_SILENCE_MS


def plain_search(segments, min_ms, max_ms):
    """Return the spans of the cheapest cuts, found by trying every first segment for every last one."""
    solutions = [(0.0, [])]
    for last, last_segment in enumerate(segments):
        best_cost, best_spans = math.inf, None
        for first in range(last, -1, -1):
            start = segments[first].start
            length = last_segment.end - start
            if first < last and (
                length > max_ms or segments[first + 1].start - segments[first].end > LONGEST_SILENCE_MS
            ):
                break
            cost, earlier_spans = solutions[first]
            cost += 0 if min_ms <= length <= max_ms else DROP_COST * (1 + length / 1000)
            if cost <= best_cost:
                best_cost, best_spans = cost, [*earlier_spans, (start, last_segment.end)]
        solutions.append((best_cost + last_segment.cut_cost, best_spans))
    return solutions[-1][1]


@pytest.mark.parametrize("seed", range(20))
def test_linear_search_gives_the_cuts_of_the_plain_one(seed):
    rng = np.random.default_rng(seed)
    lengths = np.stack([rng.choice([0, 0, 0, 100, 990, 3000], 200), rng.choice([0, 200, 1000, 2500, 9000], 200)], 1)
    costs = rng.uniform(-1, 2, 200) if seed % 2 else [-1] * 200
    edges = np.cumsum(lengths).reshape(-1, 2).tolist()
    segments = [SpeechSegment(start, end, cost) for (start, end), cost in zip(edges, costs, strict=True)]
    assert [clip[:2] for clip in join_into_clips(segments, 3000, 8000)] == plain_search(segments, 3000, 8000)


def test_rejected_segment_is_its_own_excerpt_and_no_clip_crosses_it_or_a_change_of_speaker():
    extras = [
        {},
        {},
        {"reason": "odd", "detail": "why"},
        {},
        {"speaker": "Ann"},
        {"speaker": "Ann"},
        {},
        {"starts_turn": True},
    ]
    segments = [SpeechSegment(index, index + 1, 1, str(index), **extra) for index, extra in enumerate(extras)]
    assert [clip[2:] for clip in join_into_clips(segments, 1, 100)] == [
        ("0 1", None, None, None),
        ("2", "odd", None, "why"),
        ("3", None, None, None),
        ("4 5", None, "Ann", None),
        ("6", None, None, None),
        ("7", None, None, None),
    ]


@pytest.mark.slow
def test_speech_is_found_once_whatever_the_bounds_the_name_or_gc(corpus):
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 1, 3.5, 1, 3.5))
    assert plan(corpus.recipe(sources=raw()))["rows"]["accepted"] == 3
    assert not corpus.store.exists()
    assert computed(corpus.run(sources=raw())) == {"cut": 1, "codec": 3}
    assert not corpus.run(sources=raw())["changed"]
    (corpus.root / "raw/talk.wav").rename(corpus.root / "raw/moved.wav")
    assert computed(corpus.run(sources=raw())) == {"cut": 0, "codec": 0}
    collect_garbage(Store(corpus.store), keep=1)
    assert computed(corpus.run(sources=raw(min_seconds=10))) == {"cut": 0, "codec": 1}
    assert computed(corpus.runner(corpus.recipe_path, recompute=["cut"]))["cut"] == 1
    cli("verify", corpus.store)


def test_a_recording_s_clips_share_a_split_and_keep_its_row_s_columns(corpus):
    names = [corpus.clip(f"{at}.wav", samples=spoken(1.2, 0.8, 1.2, name=at)).name for at in range(8)]
    corpus.table("shows.csv", "path,speaker,show", [[name, f"host {name}", "news"] for name in names])
    corpus.captioned(0)
    corpus.table("clips.csv", "path,text", [["0.wav", "whole"]])
    sources = [{"table": "shows.csv", "cut": {"min_seconds": 1}}, {"table": "clips.csv"}]
    corpus.run(sources=sources, splits={"train": 0.5, "test": 0.5}, stages={})
    *clips, uncut = corpus.data()
    assert [(it["speaker"], it["show"]) for it in clips] == [(f"host {it}", "news") for it in names for _ in "ab"]
    assert [it["split"] for it in clips[::2]] == [it["split"] for it in clips[1::2]]
    assert {it["split"] for it in clips} == {"train", "test"}
    assert (uncut["captions"], uncut["start_s"]) == (["whole"], None)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"table": "clips.csv", "cut": {}}, "Remove cut"),
        ({"audio": ".", "cut": {"min_seconds": 30}}, "should be over min_seconds"),
        ({"audio": ".", "cut": True, "window_seconds": 5}, "not both"),
    ],
)
def test_cut_that_cannot_be_is_refused(corpus, source, words):
    corpus.captioned(1)
    with pytest.raises(audiotok.AudiotokError, match=words):
        corpus.run(sources=[source])


def test_one_long_recording_keeps_every_worker_of_a_model_busy():
    paths = ["short"] * 3 + ["long"] * 1000
    nothing = pa.nulls(len(paths), pa.string())
    inputs = pa.table({"path": paths, "cell": nothing, "size": [1000] * len(paths), "seconds": [10.0] * len(paths)})
    parts = list(cpu_batches(DnsmosStage(), inputs, workers=4))
    assert [at for part in parts for at in range(part.start, part.stop)] == list(range(len(paths)))
    assert max(part.stop - part.start for part in parts) <= 128


def test_model_s_last_jobs_are_short_so_that_no_worker_waits_long_for_another():
    paths = [str(number) for number in range(100)]
    nothing = pa.nulls(len(paths), pa.string())
    inputs = pa.table({"path": paths, "cell": nothing, "size": [1000] * len(paths), "seconds": [10.0] * len(paths)})
    sizes = [part.stop - part.start for part in cpu_batches(DnsmosStage(), inputs, workers=2)]
    assert (sum(sizes), sizes[0], max(sizes[-3:])) == (100, 25, 6)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_recording_s_length(corpus):
    minute, peaks = spoken(*[5, 1] * 10), []
    for minutes in (1, 3, 30):  # the first is for the imports
        (folder := corpus.root / str(minutes)).mkdir()
        with soundfile.SoundFile(folder / "talk.wav", "w", 16_000, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        tracemalloc.start()
        assert corpus.run(sources=[{"audio": folder, "cut": {}}], stages={})["clips"] == 10 * minutes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 3e6  # the longer one is 115 MB of samples


@pytest.mark.parametrize("junk_name", ["a.wav", "z.wav"])
@pytest.mark.slow
def test_junk_beside_every_other_kind_of_reject_costs_only_its_own_row(corpus, junk_name):
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 4, 1))
    corpus.clip("raw/hum.wav", samples=0.1 * np.sin(np.arange(16_000) / 20))
    corpus.clip("raw/subtitled.wav", 1)
    (corpus.root / "raw/subtitled.srt").write_bytes(b"\xff")
    (corpus.root / "raw" / junk_name).write_text("<html>Not found</html>")
    summary = corpus.run(sources=raw())
    assert summary["clips"] == 1
    assert summary["reasons"] == {"bad_subtitles": 1, "no_speech": 1, "too_short": 1, "undecodable": 1}
