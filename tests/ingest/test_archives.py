"""Tars and zips are read in place, without being unpacked."""

import io
import json
import random
import re
import tarfile
import zipfile

import numpy as np
import pytest
import soundfile
import webdataset

import audiotok
from audiotok.io import archives
from audiotok.io.archives import tars
from tests.support.corpus import DATA, computed, dmel_of, heard, needs_data, read, sound, whole
from tests.support.file_contents import Pipe, samples, saved, tar, wav, zipped


def outcomes(**keys):
    return [record.reason or record.captions[0] for record in read(**keys)[1]]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_walk_gives_what_tarfile_does(format):
    rng = random.Random(format)
    names = [f"{'é' * rng.randrange(1, 60)}/{'x' * rng.randrange(80)}{at}.bin" for at in range(60)]
    content = tar({name: rng.randbytes(rng.choice([0, 1, 511, 512, 513, 9000])) for name in names}, format=format) * 2
    with tarfile.open(fileobj=io.BytesIO(content), ignore_zeros=True) as plain:
        expected = [(it.name, f"tar:{it.offset_data}:{it.size}", plain.extractfile(it).read()) for it in plain]
    walked = tars.walk(io.BytesIO(content), lambda name: name.endswith("0.bin"))
    found = [
        (it.name, it.cell, kept or archives.read_member(io.BytesIO(content), it.cell).read()) for it, kept in walked
    ]
    assert (len(found), found) == (120, expected)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_clips_are_what_webdataset_writes_and_reads_back(corpus, suffix):
    (corpus.root / "emilia").mkdir()
    with webdataset.ShardWriter(f"{corpus.root}/emilia/EN-%02d.{suffix}", maxcount=3, verbose=0) as writer:
        for at in range(7):
            about = {
                "wav": "mp3/x.mp3",
                "text": f"Wörds {at}",
                "speaker": f"s{at % 2}",
                "dnsmos": at,
                "start": 9,
                "end": 11,
            }
            writer.write({"__key__": f"{'long' * 30}/{at % 3}", "flac": saved(sound(at), "FLAC"), "json": about})
    corpus.run(sources={"table": f"emilia/*.{suffix}"}, filters={"where": {"dnsmos": {"min": 1}}})
    shards = sorted(map(str, (corpus.root / "emilia").iterdir()))
    theirs = [it for shard in shards for it in webdataset.WebDataset(shard, shardshuffle=False)][1:]
    for clip, sample in zip(corpus.data(), theirs, strict=True):
        about, played = json.loads(sample["json"]), soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")[0]
        assert (clip["captions"], clip["speaker"], clip["dnsmos"]) == (
            [about["text"]],
            about["speaker"],
            about["dnsmos"],
        )
        assert clip["id"] == f"emilia/{sample['__url__'].rpartition('/')[2]}/{sample['__key__']}.flac"
        assert np.array_equal(heard(clip), played)
        assert np.array_equal(clip["tokens"], audiotok.load_codec("dmel").encode([played])[0])


@pytest.mark.slow
def test_new_shard_is_the_only_one_opened_and_a_loose_copy_is_not_encoded_again(corpus, monkeypatch):
    for name in ("b", "d"):
        (corpus.root / f"{name}.tar").write_bytes(tar(samples(name, name * 2)))
    corpus.run(**(keys := {"sources": {"table": "*.tar", "name": "shards"}}))
    opened, plain = set(), archives.open_archive
    monkeypatch.setattr(archives, "open_archive", lambda uri, *more: opened.add(uri[-5:]) or plain(uri, *more))
    assert (corpus.run(**keys)["changed"], opened) == (False, set())
    (corpus.root / "c.tar").write_bytes(tar(samples("c")))
    assert (computed(corpus.run(**keys)), opened) == ({"codec": 1}, {"c.tar"})
    assert [(clip["row"], *clip["captions"]) for clip in corpus.data()] == list(
        enumerate(["b", "bb", "c", "d", "dd"], 1)
    )
    (corpus.root / "c.wav").write_bytes(wav("c"))
    assert computed(corpus.run(sources={"audio": "*.wav"})) == {"codec": 0}


def test_gzipped_shard_is_read_forwards_only(corpus, monkeypatch):
    (corpus.root / "a.tgz").write_bytes(tar(samples(*map(str, range(9))), "w:gz"))
    monkeypatch.setattr("audiotok.runtime.stage_inputs.MIN_BATCH_SIZE", 2)
    monkeypatch.setattr("gzip._GzipReader._rewind", None)
    assert corpus.run(sources={"table": "a.tgz"})["clips"] == 9
    assert len(list(corpus.store.glob("results/codec-*/*"))) == 1


def test_shards_on_s3_are_fetched_once_though_they_do_not_fit_the_cache(corpus, bucket, monkeypatch, tmp_path, server):
    shards = {f"{at:02d}.tar": tar(samples(f"a{at}", f"b{at}")) for at in range(14)}
    for name, content in shards.items():
        bucket.fs.pipe_file(f"{bucket.uri}/shards/{name}", content)
    monkeypatch.setenv("AUDIOTOK_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setenv("AUDIOTOK_CACHE_GB", str(10 * (len(content) + 5000) / 1e9))
    keys = {"sources": {"table": f"{bucket.uri}/shards/*.tar"}}
    assert corpus.run(**keys)["clips"] == 28
    assert not corpus.run(**keys)["changed"]
    fetched = [path for method, path in bucket.door.requests if method == "GET" and re.search(r"^[^?]*\.tar$", path)]
    assert sorted(path[-6:] for path in fetched) == list(shards)
    assert len(list(tmp_path.glob("downloads/*/*/*"))) < len(shards)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_cut_tar_gives_its_whole_samples_and_one_reject(tmp_path, mode):
    content, path = tar(samples(*"abcdef"), mode), tmp_path / ("a.tar" if mode == "w" else "a.tar.gz")
    counts = set()
    for size in range(0, len(content.rstrip(b"\0")) - 600, 397):
        path.write_bytes(content[:size])
        *found, last = read(table=path)[1]
        assert [it.audio[-5] for it in found] == list("abcdef")[: len(found)]
        assert last.reason == "truncated"
        counts.add(len(found))
    assert counts >= set(range(6))


@pytest.mark.parametrize(
    "options", [{}, {"method": zipfile.ZIP_STORED}, {"file": Pipe}], ids=["plain", "stored", "piped"]
)
@pytest.mark.slow
def test_cut_zip_gives_its_whole_members_and_one_reject(corpus, options):
    content = zipped({f"{key}.wav": wav(key) for key in "abcd"}, **options)
    (corpus.root / "a.zip").write_bytes(content[: content.index(b"c.wav") + 500])
    assert corpus.run(sources={"audio": "a.zip"}, stages={})["reasons"] == {"truncated": 1}
    assert [(clip["id"], heard(clip).tobytes()) for clip in corpus.data()] == [
        (f"a/{key}.wav", soundfile.read(io.BytesIO(wav(key)), dtype="float32")[0].tobytes()) for key in "ab"
    ]


def test_each_bad_sample_costs_itself_alone(corpus):
    members = [
        *samples("ok").items(),
        ("._ok.wav", b"macOS"),
        ("mute.txt", b"no audio"),
        *{"json.wav": wav(1), "json.json": b"{", "latin.wav": wav(2), "latin.txt": b"caf\xe8"}.items(),
        *{"two.a.wav": wav(3), "two.b.wav": wav(4), "two.txt": b"two", "bare.wav": wav(5)}.items(),
        *{"ok.wav": wav("again"), "ok.txt": b"again"}.items(),
    ]
    (corpus.root / "a.tar").write_bytes(tar(members))
    corpus.run(sources={"table": "a.tar"}, stages={})
    assert corpus.reasons() == {2: "missing_audio", **dict.fromkeys((3, 4, 5), "malformed_row"), 6: "no_caption"}
    assert [(it["id"], *it["captions"]) for it in corpus.data()] == [
        ("a/a.tar/ok.wav", "ok"),
        ("a/a.tar/ok.wav#7", "again"),
    ]
    assert outcomes(table=corpus.root / "a.tar", columns={"audio": "b.wav"})[4] == "two"


def test_member_s_name_is_never_a_path_that_is_written(corpus, tmp_path):
    names = ["../up", f"{tmp_path}/absolute", "a/../../far"]
    (corpus.root / "in").mkdir()
    (corpus.root / "in/a.tar").write_bytes(tar(samples(*names)))
    (corpus.root / "in/a.zip").write_bytes(zipped(samples(*names)))
    exports = [{"format": name, "to": f"out/{name}"} for name in ("jsonl", "parquet")]
    assert corpus.run(sources=[{"table": "in/a.tar"}, {"audio": "in/a.zip"}], exports=exports)["clips"] == 6
    written = [path.name for path in tmp_path.parent.rglob("*.wav")]
    assert not [name for name in written if name.endswith(("up.wav", "absolute.wav", "far.wav"))]


def test_member_past_the_limit_is_refused_without_being_unpacked(tmp_path, monkeypatch):
    members = samples("a") | {"big.wav": bytes(100_000), "big.txt": b"big"} | samples("c")
    for name, content in {"a.tar": tar(members), "a.tgz": tar(members, "w:gz"), "a.zip": zipped(members)}.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr("audiotok.io.archives.members.MAX_MEMBER_BYTES", 50_000)
    assert outcomes(table=tmp_path / "a.tar") == outcomes(audio=tmp_path / "a.zip") == ["a", "too_large", "c"]
    assert outcomes(table=tmp_path / "a.tgz") == ["a", "too_large"]


def test_zip_member_that_is_damaged_or_longer_than_it_says_is_rejected(corpus):
    content = bytearray(zipped(samples("a", "b", "c"), zipfile.ZIP_STORED))
    content[content.index(b"a.wav") + 900] ^= 1
    content[(at := content.rindex(b"b.wav") - 22) : at + 4] = (100).to_bytes(4, "little")
    (corpus.root / "a.zip").write_bytes(content)
    assert corpus.run(sources={"audio": "a.zip"}, stages={})["reasons"] == {"undecodable": 2}


@pytest.mark.slow
def test_table_inside_or_beside_an_archive_gives_what_the_folder_does(corpus, monkeypatch):
    monkeypatch.setattr("audiotok.io.scratch.IN_MEMORY_BYTES", 1000)
    table = "file_name,text,start,end\nwavs/é.wav,one,,\nwavs\\B.wav,two,0.02,0.08\nwavs/gone.wav,three,,\n"
    members = {"set/metadata.csv": table.encode(), "set/wavs/é.wav": wav("a"), "set/wavs/b.wav": wav("b")}
    (corpus.root / "set/wavs").mkdir(parents=True)
    for name, content in (members | {"a.zip": zipped(members), "a.tar": tar(members)}).items():
        (corpus.root / name).write_bytes(content)
    found = []
    beside = {"table": "set/metadata.csv"}
    for keys in (beside, {"table": "a.zip"}, beside | {"audio": "a.zip/set"}, beside | {"audio": "a.tar/set"}):
        assert computed(corpus.run(sources=keys | {"name": "n"})) == {"codec": 0 if found else 2}
        clips, rejects = whole(corpus.store)
        found.append(([clip | {"cell": None} for clip in clips], rejects))
    assert found[1:] == found[:-1]
    assert np.array_equal(corpus.data()[0]["tokens"], dmel_of(corpus.root / "set/wavs/é.wav"))


@needs_data
def test_wenet_s_shard_alone_and_through_its_kaldi_lists(corpus):
    shard = DATA / "corpora/wenet/shards_000000000.tar"
    assert computed(corpus.run(sources=[{"table": shard}, {"table": shard.parent, "audio": shard}])) == {"codec": 2}
    captions = [clip["captions"] for clip in corpus.data()]
    assert (captions[0], captions[:2]) == (["广州市房地产中介协会分析"], captions[2:])
