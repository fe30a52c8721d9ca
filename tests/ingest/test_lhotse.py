"""Lhotse's cuts and Kaldi's folders give the same clips as they do in Lhotse itself."""

import json

import numpy as np
import pytest

import audiotok
from audiotok.errors import BadInput
from audiotok.ingest.formats.shell_commands import parse_decode_command
from tests.support.corpus import DATA, heard, needs_data, read, sound


@pytest.fixture
def rate():
    """Return a sample rate at which times in whole milliseconds fall between samples."""
    return 22_050


@pytest.fixture
def cuts(corpus, monkeypatch, rate):
    """Return cuts of a mono file, a stereo file, and two files that are one recording's channels."""
    import lhotse

    monkeypatch.chdir(corpus.root)
    rng = np.random.default_rng(0)
    for name in ("mono", "left", "right"):
        corpus.clip(f"audio/{name}.flac", 3, rate=rate)
    corpus.clip("audio/call.wav", samples=np.stack([sound("a", 3, rate), sound("b", 3, rate)], 1), rate=rate)
    sources = [lhotse.AudioSource("file", [at], f"audio/{name}.flac") for at, name in enumerate(["left", "right"])]
    recordings = [
        *(lhotse.Recording.from_file(f"audio/{name}") for name in ("mono.flac", "call.wav")),
        lhotse.Recording("array", sources, rate, 3 * rate, 3.0),
    ]
    supervisions = [
        lhotse.SupervisionSegment(
            f"{it.id}-{channel}-{at}",
            it.id,
            round(at + rng.uniform(0.3, 0.5), 3),
            round(rng.uniform(0.2, 0.4), 3),
            channel,
            text=f"wörds {it.id} {channel} {at}",
            speaker=f"{it.id}-{channel}",
            custom={"mood": "calm"},
        )
        for it in recordings
        for channel in it.channel_ids
        for at in range(2)
    ]
    return lhotse.CutSet.from_manifests(
        lhotse.RecordingSet.from_recordings(recordings), lhotse.SupervisionSet.from_segments(supervisions)
    )


def check(corpus, cuts):
    theirs = {cut.supervisions[0].text: cut for cut in cuts.trim_to_supervisions(keep_overlapping=False)}
    assert len(corpus.data()) == len(theirs)
    for clip in corpus.data():
        [played] = (cut := theirs[clip["captions"][0]]).load_audio()
        assert clip["speaker"] == cut.supervisions[0].speaker
        assert np.array_equal(heard(clip, clip["channel"]), played)
        assert clip["rms"] == pytest.approx(np.sqrt(np.mean(played.astype(float) ** 2)))


@pytest.mark.parametrize("name", ["cuts.jsonl.gz", "cuts.json"])
@pytest.mark.slow
def test_clips_are_what_lhotse_reads_from_its_cuts(corpus, cuts, name):
    (corpus.root / "data").mkdir()
    cuts = type(cuts).from_cuts(cut.truncate(offset=0.25, duration=2.5) for cut in cuts)
    cuts.to_file(f"data/{name}")
    summary = corpus.run(sources={"table": f"data/{name}"}, stages={}, filters={"where": {"mood": "calm"}})
    assert (summary["clips"], summary["notes"]) == (10, [f"cuts: took its paths to start at {corpus.root}."])
    check(corpus, cuts)


@pytest.mark.parametrize("rate", [16_000])
def test_clips_are_what_lhotse_wrote_to_a_kaldi_folder(corpus, cuts):
    from lhotse.kaldi import export_to_kaldi

    export_to_kaldi(*cuts.decompose()[:2], "data/train")
    assert "ffmpeg" in (corpus.root / "data/train/wav.scp").read_text()
    assert corpus.run(sources={"table": "data/train"}, stages={})["clips"] == 10
    check(corpus, cuts)


def test_cuts_whose_sound_lhotse_would_change_are_rejected(corpus, cuts):
    mono = next(iter(cuts))
    type(cuts).from_cuts([mono.perturb_speed(1.1), mono.pad(9), mono.resample(16_000)]).to_file("cuts.jsonl")
    assert [it.reason for it in read(table=corpus.root / "cuts.jsonl")[1]] == [*["unsupported_cut"] * 3, None, None]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("flac -c -d -s /a/b.flac ", ("/a/b.flac", None)),
        ("/kaldi/sph2pipe -f wav -p -c 2 'a b.sph'", ("a b.sph", 1)),
        ("sox a.mp3 -t wav -r 16k -b 16 -c 1 -", ("a.mp3", None)),
        ("ffmpeg -threads 1 -i a.opus -ar 16000 -map_channel 0.0.1 -f wav pipe:1", ("a.opus", 1)),
        ("cat a.wav", ("a.wav", None)),
        *((it, None) for it in ("sox a.wav -t wav - speed 1.1", "sox a.wav -t wav - trim 1 2", "cat a.wav b.wav")),
        *((it, None) for it in ("ffmpeg -ss 3 -i a.wav -f wav -", "cat a.wav | rev", "cat $HOME/a.wav", "rm a.wav")),
        *((it, None) for it in ("cat 'a.wav", "", "flac -c -d --skip=9 a.flac", "cat a.wav; touch x")),
    ],
)
def test_command_is_read_only_if_it_just_decodes_one_file(command, expected):
    try:
        assert parse_decode_command(command) == expected
    except BadInput as fault:
        assert (fault.reason, expected) == ("shell_command", None)  # noqa: PT017


def test_kaldi_folder_accounts_for_every_utterance_and_runs_nothing(corpus):
    corpus.clip("a.wav", 1)
    lists = {
        "wav.scp": f"a {corpus.root}/a.wav\nrun touch {corpus.root}/ran.wav |\n",
        "segments": "a1 a 0.5 -1\nbare a 0 0.2\nbad a 0\nr1 run 0 1\nlost gone 0 1\ntwice a 0 0.3\n",
        "text": "a1 two  words\nbad x\nr1 x\nlost x\ntwice x\ntwice y\nextra x\n",
    }
    for name, content in lists.items():
        (corpus.root / name).write_text(content)
    corpus.run(sources={"table": "."}, stages={})
    reasons = ["no_caption", "malformed_row", "shell_command", "missing_audio", "malformed_row", "missing_audio"]
    assert (corpus.reasons(), (corpus.root / "ran.wav").exists()) == (dict(enumerate(reasons, 2)), False)
    assert [(clip["captions"], clip["seconds"]) for clip in corpus.data()] == [(["two  words"], 0.5)]
    (corpus.root / "utt2spk").write_text("a1 anna\n")
    corpus.run(sources={"table": "."}, stages={})
    assert corpus.data()[0]["speaker"] == "anna"


@needs_data
def test_lhotse_s_own_fixtures(corpus):
    root = DATA / "corpora/lhotse"
    sources = [{"table": root / "test/fixtures" / name / "cuts.json", "name": name} for name in ("ami", "ljspeech")]
    corpus.run(sources=sources, stages={}, filters={"require_caption": False})
    first = json.loads((root / "test/fixtures/ami/cuts.json").read_text())[0]["supervisions"][0]
    clip = corpus.data()[0]
    assert (clip["captions"], clip["speaker"], clip["seconds"]) == (
        [first["text"]],
        first["speaker"],
        first["duration"],
    )
    assert len(corpus.data()) == 4
    with pytest.raises(audiotok.AudiotokError, match="commonest reason is shell_command"):
        corpus.run(sources={"table": root / "kaldi"})


def test_table_of_padded_cuts_alone_says_to_save_their_audio(corpus, cuts):
    cuts.pad(duration=9).to_file(corpus.root / "padded.jsonl")
    _, records = read(table=corpus.root / "padded.jsonl")
    assert {record.reason for record in records} == {"unsupported_cut"}
    assert "save_audios" in records[0].detail


def test_supervisions_or_recordings_alone_are_refused_with_the_way_to_make_cuts(corpus, cuts):
    recordings, supervisions, _ = cuts.decompose()
    for name, manifest in {"recordings.jsonl": recordings, "supervisions.jsonl.gz": supervisions}.items():
        manifest.to_file(corpus.root / name)
        with pytest.raises(audiotok.AudiotokError, match="lhotse cut simple"):
            read(table=corpus.root / name)
