"""These tests decode files that are joined, damaged or wrongly sized, and sound that changes or stops midway."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import correlate

import audiotok
from audiotok.audio.decode import decode_file
from audiotok.errors import BadInput
from audiotok.steps.probe.probe_stages import measure_audio
from tests.support.corpus import computed, sound
from tests.support.file_contents import saved

ID3V1 = b"TAG" + b"a title".ljust(125, b"\0")


def encoded(format, codec, *stretches, rate=48_000, layout="mono", video=False, **options):
    """Each stretch is its start in seconds, and its samples."""
    with av.open(file := io.BytesIO(), "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        if video:
            pictures = container.add_stream("mpeg4", rate=5, width=16, height=16)
            container.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode(None)])
        for start, samples in stretches:
            planes = np.tile(samples, (stream.layout.nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start * rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def mp3(seconds, rate=48_000, xing=True, **options):
    return encoded("mp3", "libmp3lame", (0, sound("a", seconds, rate)), rate=rate, write_xing=str(int(xing)), **options)


def facts(content):
    return measure_audio(decode_file(io.BytesIO(content)))


def samples_of(content):
    return np.concatenate([block.mono() for block in decode_file(io.BytesIO(content))])


def damaged(content, count=700):
    return content[: len(content) // 2] + bytes([0x55]) * count + content[len(content) // 2 + count :]


@pytest.mark.parametrize("format", ["WAV", "AIFF", "FLAC", "OGG", "opus"])
def test_joined_files_give_every_part(format):
    sounds = sound("a", 1, 48_000), sound("b", 2, 48_000), sound("a", 1, 48_000)
    parts = [encoded("ogg", "libopus", (0, it)) if format == "opus" else saved(it, format, 48_000) for it in sounds]
    assert np.array_equal(samples_of(b"".join(parts)), np.concatenate(list(map(samples_of, parts))))
    assert (facts(parts[0])["repair"], "joined" in facts(b"".join(parts))["repair"]) == (None, True)


@pytest.mark.parametrize("xing", [True, False])
@pytest.mark.parametrize("second", [{}, {"rate": 22_050}, {"layout": "stereo"}], ids=str)
def test_joined_mp3s_give_both_at_the_first_one_s_rate_and_channels(xing, second):
    found = facts(mp3(1, xing=xing) + mp3(2, xing=xing, **second))
    assert (found["seconds"], found["sample_rate"], found["channels"]) == (pytest.approx(3.05, abs=0.1), 48_000, 1)


@pytest.mark.parametrize("xing", [True, False])
@pytest.mark.parametrize("count", [1, 40, 700])
def test_damage_in_the_middle_of_an_mp3_costs_only_those_frames(xing, count):
    assert facts(damaged(mp3(6, xing=xing), count))["seconds"] == pytest.approx(5.95, abs=0.15)


@pytest.mark.parametrize("xing", [True, False])
@pytest.mark.parametrize("junk", [bytes(5000), b"LYRICSBEGIN" + b"la " * 99 + b"LYRICS200" + ID3V1], ids=len)
def test_junk_after_an_mp3_changes_nothing(xing, junk):
    whole, found = facts(content := mp3(2, xing=xing)), facts(content + junk)
    assert (found["seconds"], found["repair"]) == (pytest.approx(whole["seconds"], abs=0.03), None)


@pytest.mark.parametrize("stated", [0, 8000])
def test_wav_whose_recorder_died_is_read_to_its_end(stated):
    stale = bytearray(whole := saved(sound("a", 2), "WAV"))
    stale[4:8], stale[40:44] = (36 + stated).to_bytes(4, "little"), stated.to_bytes(4, "little")
    assert np.array_equal(samples_of(stale), samples_of(whole))


@pytest.mark.parametrize(
    "after", [bytes(3000), b"LIST\xb8\x0b\0\0" + b"x" * 3000, b"ID3" + b"x" * 3000, ID3V1], ids=len
)
def test_what_follows_a_wav_s_sound_is_not_taken_for_more(after):
    assert facts((whole := saved(sound("a"), "WAV")) + after) == facts(whole)


def test_piped_flac_with_a_tag_is_whole():
    piped = bytearray(whole := saved(sound("a", 2), "FLAC"))
    piped[22:26] = bytes(4)
    assert np.array_equal(samples_of(piped + ID3V1), samples_of(whole))


def noise_in_packets():
    content = bytearray(encoded("adts", "aac", (0, sound("a", 4, 48_000))))
    at = 0
    while length := int.from_bytes(content[at + 3 : at + 6]) >> 5 & 0x1FFF:
        content[at + 7 : at + 12] = b"\x1f" * 5 if at > 9000 else content[at + 7 : at + 12]
        at += length
    return content


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: (ogg := saved(sound("a", 9), "OGG"))[: ogg.rfind(b"OggS")], "truncated"),
        (lambda: saved(sound("a") * 2000, "WAV", subtype="FLOAT"), "not_finite"),
        (lambda: saved(np.stack([sound("a"), sound("b") / 1000 - sound("a")], 1), "WAV"), "inverted_channels"),
        (lambda: encoded("matroska", "pcm_s16le", (0, sound("a")), (9000, sound("b"))), "undecodable"),
        (noise_in_packets, "undecodable"),
    ],
)
def test_what_cannot_be_repaired_is_rejected(make, reason):
    with pytest.raises(BadInput) as fault:
        facts(make())
    assert fault.value.reason == reason


def test_one_channel_of_an_inverted_pair_can_be_kept(corpus):
    corpus.clip("in/a.wav", samples=np.stack([sound("a"), -sound("a")], 1), subtype="FLOAT")
    corpus.run(sources={"audio": "in", "channel": 0})
    assert np.array_equal(corpus.data()[0]["tokens"], audiotok.load_codec("dmel").encode([sound("a")])[0])


@pytest.mark.parametrize(("format", "codec"), [("matroska", "pcm_s16le"), ("mp4", "aac")])
def test_video_s_sound_is_where_a_player_has_it(format, codec):
    samples = samples_of(encoded(format, codec, (2, played := sound("a", 1, 48_000)), video=True))
    assert correlate(samples, played, "valid").argmax() / 48_000 == pytest.approx(2, abs=0.002)


def test_only_clips_whose_sound_the_decoder_now_repairs_are_computed_again(corpus, monkeypatch):
    stretches = (0, sound("a", 1, 48_000)), (2, sound("b", 2, 48_000))
    (corpus.root / "gap.mkv").write_bytes(encoded("matroska", "pcm_s16le", *stretches))
    rows = [[corpus.clip("a.wav").name, "a", "", ""], ["gap.mkv", "before", 0, 0.5], ["gap.mkv", "after", 2, 2.5]]
    corpus.table("clips.csv", "file,text,start,end", rows)
    with monkeypatch.context() as earlier:
        earlier.setattr("audiotok.audio.ffmpeg._TIMED", set())
        earlier.setattr("audiotok.steps.probe.probe_stages.Probe.revision", 1)
        corpus.run()
    summary = corpus.run()
    assert (computed(summary), summary["version"]) == ({"codec": 1}, 2)
    assert "needed repair: 1, such as clips/gap.mkv@2.0-2.5" in summary["warnings"][0]
    soundfile.write(corpus.root / "b.wav", stretches[1][1][:24_000], 48_000)
    assert corpus.data()[2]["rms"] == pytest.approx(facts((corpus.root / "b.wav").read_bytes())["rms"], rel=1e-3)


@pytest.mark.parametrize("format", ["RF64", "W64", "CAF", "AU", "NIST"])
def test_file_that_is_shorter_than_its_header_says_is_truncated(format):
    content = saved(sound("a", 2), format, subtype="PCM_16")
    assert (facts(content)["seconds"], facts(content)["repair"]) == (2, None)
    with pytest.raises(BadInput, match="truncated"):
        facts(content[: len(content) // 2])


def with_sound_size(content, size):
    """Return a WAV file of a 44-byte header whose two sizes are worked out from this one."""
    return content[:4] + (size + 36).to_bytes(4, "little") + content[8:40] + size.to_bytes(4, "little") + content[44:]


@pytest.mark.parametrize("uncounted", [0, 8])
def test_wav_whose_header_counts_its_own_bytes_is_whole(uncounted):
    content = saved(sound("a", 2), "WAV")
    overstated = with_sound_size(content, len(content) - uncounted)
    assert np.array_equal(samples_of(overstated), samples_of(content))
    assert "counts its own bytes" in facts(overstated)["repair"]
    with pytest.raises(BadInput, match="truncated"):
        facts(overstated[:-100])


@pytest.mark.slow
def test_whole_wav_that_an_earlier_release_stored_as_truncated_is_probed_again(corpus, monkeypatch):
    corpus.captioned(2)
    content = (corpus.root / "1.wav").read_bytes()
    (corpus.root / "1.wav").write_bytes(with_sound_size(content, len(content)))

    def as_released(_file):
        raise BadInput("truncated", "by its own framing the file lacks 44 bytes or more")

    with monkeypatch.context() as patch:
        patch.setattr("audiotok.audio.containers.size_counts_header", as_released)
        assert corpus.run()["reasons"] == {"truncated": 1}
    summary = corpus.run()
    assert (summary["reasons"], summary["files"]["probed"]) == ({}, 1)
