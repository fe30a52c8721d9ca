"""The `audio` export writes each clip's sound and metadata in every layout."""

import errno
import io
import json
import shutil
import tempfile
import zipfile

import numpy as np
import pyloudnorm
import pytest
import soundfile
import webdataset

import audiotok
from audiotok.audio import references
from audiotok.audio.write_audio import write_pcm16
from audiotok.outputs.exports.audio import parts_with_audio, write_clips
from audiotok.outputs.exports.output_folder import OutputFolder
from tests.support import seeded
from tests.support.corpus import Corpus, cli, contents, heard, sound, spoken

ODD = '../"a|b"\nnaïve'
LAYOUTS = {"folder": "*/metadata.jsonl", "ljspeech": "*/metadata.csv", "webdataset": "*.tar"}


def audio(to="out", **options):
    return {"format": "audio", "to": to, **options}


@pytest.fixture
def mixed(corpus):
    """Make a corpus with spans of one recording, one channel of another, and a member of a zip."""
    corpus.clip("talk.v2.flac", 3)
    corpus.clip("日本.wav", samples=np.stack([sound("l", 1, 8000), sound("r", 1, 8000)], 1), rate=8000)
    rows = [
        ["talk.v2.flac", 0.25, 1, "", "one", "ann", "train", "x"],
        ["日本.wav", 0, 0.5, 1, "right", "bob", "test", "y"],
        ["talk.v2.flac", 1, 2.5, "", '"two" 2', "ann", "train", 3],
        ["talk.v2.flac", 0.25, 1, "", "uno", "ann", "train", "x"],
    ]
    corpus.table("clips.csv", "path,start,end,channel,text,speaker,split,mood", rows)
    with zipfile.ZipFile(corpus.root / "more.zip", "w") as archive:
        archive.write(corpus.clip("m.wav"), "in/m.wav")
        archive.writestr("in/m.txt", "zipped")
    corpus.sources = [{"table": "clips.csv"}, {"audio": "more.zip"}]
    return corpus


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_layout_goes_back_in_as_the_same_clips_and_has_the_same_bytes_anywhere(mixed, layout):
    mixed.run(sources=mixed.sources, exports=[audio(layout=layout), audio("elsewhere/{version}", layout=layout)])
    assert contents(mixed.root / "out") == contents(mixed.root / "elsewhere/1")
    (again := Corpus(mixed.root / "again")).root.mkdir()
    summary = again.run(sources=[{"table": mixed.root / "out" / LAYOUTS[layout]}])
    assert (summary["rows"]["rejected"], summary["warnings"]) == (0, [])
    before, after = (sorted(it.data(), key=lambda clip: clip["captions"]) for it in (mixed, again))
    assert len(before) == 4
    for one, other in zip(before, after, strict=True):
        keys = ["split", "captions", "sample_rate", "seconds", *["speaker", "mood"] * (layout != "ljspeech")]
        assert [one.get(key) for key in keys] == [other.get(key) for key in keys]
        np.testing.assert_array_equal(heard(other), heard(one, 1 if one["speaker"] == "bob" else None))
        np.testing.assert_array_equal(other["tokens"], one["tokens"])


def test_cut_clips_are_written_at_the_rate_and_the_loudness(corpus):
    corpus.clip("raw/talk.wav", samples=np.concatenate([0.1 * spoken(3.5, 1), spoken(3.5)]))
    exports = [audio(sample_rate=24_000, audio_format="flac")]
    corpus.run(sources=[{"audio": "raw", "cut": {}}], loudness=-26, stages={}, exports=exports)
    lines = list(map(json.loads, (corpus.root / "out/train/metadata.jsonl").open()))
    assert [list(it) for it in lines] == [["file_name", "id", "speaker", "seconds", "lufs", "gain_db"]] * 2
    for line in lines:
        samples, rate = soundfile.read(corpus.root / "out/train" / line["file_name"])
        assert (rate, line["file_name"][-5:], len(samples)) == (24_000, ".flac", round(line["seconds"] * rate))
        assert pyloudnorm.Meter(rate).integrated_loudness(samples) == pytest.approx(-26, abs=0.15)


@pytest.mark.parametrize("options", [{"layout": "ljspeech"}, {"layout": "webdataset", "shard_mb": 0.14}])
@pytest.mark.slow
def test_only_new_clips_are_written_and_only_our_stale_files_go(corpus, monkeypatch, options):
    written, write = [], write_clips.write_pcm16
    monkeypatch.setattr(write_clips, "write_pcm16", lambda *arguments: written.append(write(*arguments)))
    names, keys = corpus.captioned(6), {"exports": [audio(**options)]}
    corpus.run(**keys)
    (notes := corpus.root / "out/train/wavs/notes.txt").parent.mkdir(parents=True, exist_ok=True)
    notes.write_text("mine")
    before, written[:] = contents(corpus.root / "out"), []
    corpus.captioned(7)
    corpus.run(**keys)
    assert len(written) == (1 if options["layout"] == "ljspeech" else 2)  # the new clip shares the last tar with one
    assert all(len(it) <= 140_000 for it in contents(corpus.root / "out").values())
    corpus.name_clips(names)
    corpus.run(**keys)
    assert contents(corpus.root / "out") | {"layout.json": b""} == before | {"layout.json": b""}


@pytest.mark.parametrize(
    "options",
    [["audio", "layout=webdataset", "shard_mb=0.05"], ["parquet", "embed_audio=true", "rows_per_file=1"]],
    ids=["tars", "parquet"],
)
def test_recording_that_is_spread_over_many_files_is_decoded_once(corpus, monkeypatch, options):
    names = [corpus.clip(f"{name}.wav", 3).name for name in "ab"]
    spans = [[name, start, start + 0.4] for start in (0, 1, 2) for name in names]
    corpus.table("clips.csv", "file_name,start,end", spans)
    corpus.run(stages={})
    decoded, decode = [], references.decode_file
    monkeypatch.setattr(references, "decode_file", lambda *arguments: decoded.append(1) or decode(*arguments))

    def export(to):
        format, *settings = options
        flags = [word for setting in settings for word in ("--option", setting)]
        cli("export", corpus.store, "--format", format, "--to", corpus.root / to, *flags)
        return contents(corpus.root / to)

    together = export("together")
    assert len([name for name in together if "train-0" in name]) == 6
    assert len(decoded) == 2
    monkeypatch.setattr(parts_with_audio, "CLIPS_PER_BATCH", 1)
    assert export("one-by-one") == together
    assert len(decoded) == 2 + 6


def test_someone_else_s_file_or_a_changed_recording_stops_it_and_leaves_the_last_one_whole(corpus):
    corpus.captioned(2)
    corpus.run(exports=[audio()])
    before = contents(corpus.root / "out")
    (corpus.root / "theirs").mkdir()
    (corpus.root / "theirs/train").write_text("mine")

    def export(to):
        cli("export", corpus.store, "--format", "audio", "--to", corpus.root / to, "--option", "sample_rate=8000")

    with pytest.raises(audiotok.AudiotokError, match="would replace"):
        export("theirs")
    corpus.clip("1.wav", samples=sound("other", 0.35))
    with pytest.raises(audiotok.AudiotokError, match=r"1\.wav has changed since"):
        export("out")
    (corpus.root / "0.wav").unlink()
    with pytest.raises(audiotok.AudiotokError, match=r"0\.wav has gone"):
        export("out")
    assert (contents(corpus.root / "out"), contents(corpus.root / "theirs")) == (before, {"train": b"mine"})


def test_text_and_splits_stay_text(corpus):
    corpus.table("clips.csv", "path,text,split", [[corpus.clip("-rf $(a).wav").name, ODD, "../up"]])
    summary = corpus.run(exports=[audio(), audio("lj", layout="ljspeech")])
    line = json.loads((corpus.root / "out/%2E.%2Fup/metadata.jsonl").read_text())
    assert (line["text"], line["file_name"][:5]) == (ODD, "rf_a-")
    assert (corpus.root / "lj/%2E.%2Fup/metadata.csv").read_text().split("|")[1] == '../"a\u00a6b" naïve'
    assert summary["warnings"][0].startswith("The audio export: 1 clips whose text had a line break")


def test_webdataset_reads_the_tars(mixed):
    mixed.run(sources=mixed.sources, exports=[audio(layout="webdataset", shard_mb=0.1)])
    tars = sorted(map(str, (mixed.root / "out").glob("train-*.tar")))
    assert [it[-16:] for it in tars[:2]] == ["train-000000.tar", "train-000001.tar"]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert [it["json"]["text"] for it in samples] == [["one", "uno"], ['"two" 2'], ["zipped"]]
    for sample, clip in zip(samples, mixed.data(split="train"), strict=True):
        np.testing.assert_array_equal(sample["tokens.npy"], clip["tokens"])
        np.testing.assert_array_equal(soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")[0], heard(clip))


@pytest.mark.slow
def test_qwen3_lines_have_codes_and_one_reference_for_each_speaker(corpus, tmp_path):
    mimi = seeded.save_mimi(tmp_path / "mimi", 4, **seeded.TINY_MIMI | {"num_quantizers": 17})
    stages = {"codec": {"model": seeded.save_qwen3(tmp_path / "qwen3", mimi)}}
    takes = [(1, "ann", "train"), (4, "ann", "test"), (3.5, "ann", "train"), (1, "bob", "train")]
    rows = [[corpus.clip(f"{at}.wav", seconds).name, f"line {at}", *rest] for at, (seconds, *rest) in enumerate(takes)]
    corpus.table("clips.csv", "path,text,speaker,split", rows)
    exports = [audio(layout="qwen3"), audio("rooted", layout="qwen3", audio_root="/data/")]
    assert "2 speakers, each in SPLIT.SPEAKER.jsonl" in corpus.run(stages=stages, exports=exports)["warnings"][0]
    names = ("train.ann", "train.bob", "test.ann")
    lines = [json.loads(line) for name in names for line in (corpus.root / f"out/{name}.jsonl").open()]
    assert list(lines[0]) == ["audio", "text", "ref_audio", "audio_codes"]
    assert [it["ref_audio"] for it in lines] == [lines[at]["audio"] for at in (1, 1, 2, 1)]
    assert lines[0]["audio_codes"] == corpus.data()[0]["tokens"].tolist()
    assert np.shape(lines[0]["audio_codes"]) == (13, 16)
    assert soundfile.info(corpus.root / "out" / lines[0]["ref_audio"]).samplerate == 24_000
    assert json.loads((corpus.root / "rooted/test.ann.jsonl").read_text())["audio"] == f"/data/{lines[3]['audio']}"
    assert corpus.run(stages=stages, exports=exports, filters={"where": {"speaker": "ann"}})["warnings"] == []
    assert sorted(path.name for path in corpus.root.glob("out/*.jsonl")) == ["test.jsonl", "train.jsonl"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"exports": [audio(layout="qwen3")]}, "needs all 16 codebooks of Qwen"),
        ({"exports": [audio(layout="qwen3", sample_rate=16_000)]}, "24000 Hz"),
        ({"exports": [audio(layout="ljspeech", audio_format="flac")]}, "holds WAV"),
        ({"exports": [audio(codec="codec")]}, "of no use in the folder layout"),
        ({"exports": [audio()], "sources": [{"audio": "."}]}, "which is read as a source"),
    ],
)
def test_export_that_cannot_be_is_refused_before_any_work(corpus, keys, words):
    corpus.captioned(1)
    with pytest.raises(audiotok.AudiotokError, match=words):
        corpus.run(**keys)
    assert not corpus.store.exists()


class FillingDisk(io.BytesIO):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def write(self, content):
        if self.tell() + len(content) > self.room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(content)


@pytest.mark.parametrize("format", ["flac", "wav"])
def test_disk_that_fills_at_any_point_of_a_file_is_an_error(format):
    blocks = np.array_split(sound("a", 1.1), 3)
    write_pcm16(whole := io.BytesIO(), blocks, 16_000, format)
    size = len(whole.getvalue())
    for room in (0, 20, size // 2, size - 100, size - 1):
        with pytest.raises(OSError, match="No space left"):
            write_pcm16(FillingDisk(room), blocks, 16_000, format)


def test_disk_that_fills_in_a_flac_s_last_frame_leaves_no_cut_file_in_a_tar(corpus, small_disk, monkeypatch):
    corpus.name_clips([corpus.clip("a.wav", samples=np.random.default_rng(0).uniform(-1, 1, 5 * 4096 - 1)).name])
    corpus.run(stages={})
    write_pcm16(whole := io.BytesIO(), [heard(corpus.data()[0])], 16_000, "flac")
    room = (len(whole.getvalue()) // 4096 - 1) * 4096  # Python would buffer a smaller rest, and fail on closing
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
    monkeypatch.setattr(OutputFolder, "scratch", lambda _: tempfile.TemporaryDirectory(dir=small_disk))
    with pytest.raises(OSError, match="No space left"):
        cli("export", corpus.store, "--format", "audio", "--to", corpus.root / "out", "--option", "layout=webdataset")
    assert contents(corpus.root / "out") == {}


@pytest.mark.slow
def test_held_run_leaves_an_export_that_it_cannot_write_and_warns(corpus):
    corpus.captioned(2)
    corpus.run(stages={}, exports=[audio()])
    corpus.clip("1.wav", samples=sound("other", 0.35))
    exports = [audio(), {"format": "jsonl", "to": "tokens"}]
    corpus.run(exports=exports)
    before = contents(corpus.root / "out")
    cli("rollback", corpus.store, 1)
    summary = corpus.run(exports=exports)
    assert (summary["held"], contents(corpus.root / "out")) == (True, before)
    assert ["1.wav has changed" in summary["warnings"][1], "version 3 lacks" in summary["warnings"][2]] == [True, True]
