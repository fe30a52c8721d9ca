"""Each folder of the real cases gives what its expected.txt says."""

import pytest

from audiotok.audio.decode import decode
from audiotok.errors import AudiotokError, BadInput
from audiotok.pipeline.starter_recipe import open_guessed
from audiotok.steps.probe.probe_stages import measure_audio
from tests.support.corpus import DATA, needs_data, read

CASES = DATA / "cases"
ONE, TWO = "The kettle is on.", "Rain fell all night."
BOTH, SPANS = [(ONE,), (TWO,)], [(ONE, 0, 1.5), (TWO, 1.5, 2.5)]

# Each file's seconds, or its reason.
SOUNDS = {
    **{"channels-change": 3.2, "flac-piped-id3v1": 2, "mp3-damaged-middle": 5.8, "mp3-joined": 3.1},
    **{"mp3-junk-no-xing": 6, "ogg-cut-at-page": "truncated", "rate-change": 3.1, "wav-size-zero": 2},
    **{"stereo-inverted": "inverted_channels", "wav-float-unscaled": "not_finite", "wav-stale-size": 2},
}
# Each row's caption and whichever it has of a speaker, a split, a span and a channel; or its reason.
ROWS = {
    "caption-bare-line-break/train.csv": ["malformed_row", "malformed_row", (TWO,)],
    "folder-lab": BOTH,
    "folder-librispeech": [(ONE, "1"), (TWO, "1")],
    "folder-libritts": BOTH,
    "folder-one-bad-txt": [(ONE,), "malformed_row"],
    "folder-split-metadata": [(TWO, "test"), (ONE, "train")],
    "folder-vctk": [(ONE, "p1")],
    "pipe-csv-quoting/metadata.csv": [(ONE,), ('She said "stop" twice.',)],
    "pipe-four-columns/train.list": [(ONE, "anna"), (TWO, "ben")],
    "pipe-header-speaker/metadata_train.csv": [(ONE, "anna"), (TWO, "anna")],
    "pipe-in-caption/metadata.csv": [(ONE,), "malformed_row"],
    "pipe-path-text-speaker/train.txt": [(ONE, "0"), (TWO, "1")],
    "piper-wav-folder/metadata.csv": BOTH,
    "span-channel/calls.jsonl": [(ONE, "agent", 0, 1, 0), (TWO, "caller", 0, 1, 1)],
    "span-decimal-comma/segments.csv": [(ONE, 0.5, 1.25), (TWO, 1.375, 2.5)],
    "span-onset-offset/segments.csv": SPANS,
    **{f"span-unknown-names/{it}.csv": SPANS for it in ("begin-end", "start-ms", "start-seconds", "start-stop")},
    "table-array-audio/train.parquet": BOTH,
    "table-gzip/manifest.jsonl.gz": [(ONE,)],
    "table-suffix-case/metadata.csv": BOTH,
}


@needs_data
def test_every_tested_case_is_in_the_corpus():
    """The corpus may also hold cases for features that are not built yet."""
    tested = {*SOUNDS, *(name.partition("/")[0] for name in ROWS), "span-milliseconds", "video-timeline"}
    assert tested <= {path.name for path in CASES.iterdir()}


@needs_data
@pytest.mark.parametrize("case", SOUNDS)
def test_sound(case):
    def outcome(path):
        try:
            return measure_audio(decode(str(path)))["seconds"]
        except BadInput as fault:
            return fault.reason

    found = [outcome(path) for path in (CASES / case).iterdir() if path.name != "expected.txt"]
    assert found == [pytest.approx(SOUNDS[case], abs=0.1)] * max(len(found), 1)


@needs_data
def test_rows_and_their_clips(corpus):
    sources, clips = [], 0
    for name, expected in ROWS.items():
        keys, reader = open_guessed(str(CASES / name), "utf-8")
        cells = (
            it.reason or (*it.captions, it.speaker, it.split, it.start_s, it.end_s, it.channel)
            for it in reader.records()
        )
        assert [it if isinstance(it, str) else tuple(x for x in it if x is not None) for it in cells] == expected, name
        sources.append(keys)
        clips += sum(isinstance(it, tuple) for it in expected)
    summary = corpus.run(sources=sources, stages={})
    assert (summary["clips"], summary["reasons"]) == (clips, {"malformed_row": 4})


@needs_data
def test_spans_in_milliseconds_and_of_late_sound(corpus):
    corpus.run(sources=[{"table": CASES / it / "segments.csv"} for it in ("video-timeline", "span-milliseconds")])
    assert [clip["rms"] for clip in corpus.data()] == pytest.approx([0.28] * 3, abs=0.01)
    assert ["look like milliseconds" in it for it in corpus.data().rejects()["detail"]] == [True] * 2


@needs_data
def test_files_that_were_misread(corpus):
    cases = DATA / "cases-files"
    sources = [{"audio": cases / name} for name in ("folder-accents", "rf64-cut", "wav-size-overstated")]
    summary = corpus.run(sources=[*sources, {"table": cases / "pipe-word-taken-as-header/metadata.csv"}], stages={})
    accented, overstated, *listed = corpus.data()
    assert summary["reasons"] == {"truncated": 1}
    assert (len(accented["captions"]), overstated["seconds"]) == (1, 2)
    assert [clip["captions"] for clip in listed] == [["one"], ["file"], ["three"]]


@needs_data
def test_lhotse_manifests_that_cannot_be_read_say_what_to_do(corpus):
    cases = DATA / "cases-speech"
    with pytest.raises(AudiotokError, match="lhotse cut simple"):
        corpus.run(sources=[{"table": cases / "lhotse-recordings/supervisions.jsonl"}])
    [record] = read(table=cases / "lhotse-mixed/cuts.jsonl")[1]
    assert record.reason == "unsupported_cut"
