"""Audio of every format decodes to the right samples, in bounded memory, or is rejected with a reason."""

import csv
import io
import socket
import time
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import soxr

import audiotok
from audiotok.audio import references
from audiotok.audio.blocks import resample_to_mono
from audiotok.audio.decode import decode, decode_file
from audiotok.audio.prefetch import read_ahead
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.io import files
from audiotok.steps.probe.probe_stages import measure_audio
from tests.support.corpus import DATA, needs_data, sound
from tests.support.file_contents import saved


def muxed(path, samples, format, codec, codec_options=None, **options):
    with av.open(str(path), "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono", options=codec_options)
        if codec_options:
            stream.codec_context.qscale = True
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


def read(tmp_path, content):
    (tmp_path / "clip.wav").write_bytes(content)
    return audiotok.read_audio(tmp_path / "clip.wav")[0]


def reason(tmp_path, content):
    (tmp_path / "clip.wav").write_bytes(content)
    with pytest.raises(BadInput) as fault:
        measure_audio(decode(str(tmp_path / "clip.wav")))
    return fault.value.reason


@needs_data
def test_every_real_format_decodes_to_its_length_and_level():
    known = "audioread/", "derived/", "lhotse/", "pydub/", "scipy/", "tinytag/", "torchcodec/"
    with (DATA / "formats" / "expected.csv").open(encoding="utf-8") as table:
        rows = [row for row in csv.DictReader(table) if row["file_name"].startswith(known)]
    assert len(rows) > 40
    for row in rows:
        samples, rate = audiotok.read_audio(DATA / "formats" / row["file_name"])
        assert rate == int(row["sample_rate"]), row
        # The table's lengths are FFmpeg's, which leaves out the last 128 samples of one Vorbis file.
        assert len(samples) / rate == pytest.approx(float(row["seconds"]), abs=0.003), row
        assert np.sqrt(np.mean(samples.astype(float) ** 2)) == pytest.approx(float(row["rms"]), rel=1e-3, abs=1e-7), row


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_blocks_join_to_the_whole_file(tmp_path, monkeypatch, format):
    content = saved(np.stack([sound("left", 3), sound("right", 3)], 1), format)
    whole = soundfile.read(io.BytesIO(content), dtype="float32")[0].mean(axis=1)
    monkeypatch.setattr("audiotok.audio.decode.BLOCK_SAMPLES", 5000)
    np.testing.assert_allclose(read(tmp_path, content), whole, atol=1e-6)
    np.testing.assert_allclose(
        audiotok.read_audio(tmp_path / "clip.wav", 24_000)[0], soxr.resample(whole, 16_000, 24_000), atol=1e-6
    )


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "AIFF", "AU", "CAF", "RF64", "W64", "FLAC"])
def test_every_16_bit_value_becomes_the_float_that_libsndfile_gives(tmp_path, format):
    path = tmp_path / "clip"
    soundfile.write(path, np.arange(-(2**15), 2**15, dtype=np.int16), 16_000, "PCM_16", format=format)
    np.testing.assert_array_equal(audiotok.read_audio(path)[0], soundfile.read(path, dtype="float32")[0], strict=True)


@pytest.mark.parametrize("format", ["WAV", "AIFF", "FLAC", "OGG"])
def test_download_cut_short_is_truncated(tmp_path, format):
    content = saved(sound("a", 5), format)
    assert reason(tmp_path, content[: len(content) * 2 // 3]) == "truncated"


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("webm", "libopus"), ("ogg", "libopus")])
def test_container_decodes_whole_and_is_truncated_when_cut(tmp_path, format, codec):
    content = muxed(tmp_path / "whole", sound("a", 3, 48_000), format, codec)
    assert len(read(tmp_path, content)) == pytest.approx(3 * 48_000, abs=1100)
    assert reason(tmp_path, content[: len(content) * 2 // 3]) == "truncated"


def test_header_that_overstates_gives_what_decodes(tmp_path):
    wav, flac = (bytearray(saved(sound("a"), format)) for format in ("WAV", "FLAC"))
    streamed = bytearray(wav)
    streamed[4:8] = streamed[40:44] = b"\xff" * 4
    wav[40:44] = (10**6).to_bytes(4, "little")
    flac[22] = 0xFF  # 74 hours
    assert [len(read(tmp_path, content)) for content in (wav, streamed, flac)] == [8000] * 3


def test_mp3_of_varying_rate_with_no_stated_length_is_read_to_its_end(tmp_path):
    quiet_after_loud = np.concatenate([sound("a", 1, 48_000), np.full(9 * 48_000, 1e-4, np.float32)])
    content = muxed(tmp_path / "a", quiet_after_loud, "mp3", "libmp3lame", {"global_quality": "236"}, write_xing="0")
    assert soundfile.info(tmp_path / "a").duration < 9, "this file should fool libsndfile"
    assert len(read(tmp_path, content)) == pytest.approx(480_000, abs=3000)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "undecodable"),
        (b"<html>404 Not Found</html>", "undecodable"),
        (saved(np.zeros(0), "WAV"), "undecodable"),
        (saved(np.zeros(800), "WAV"), "silent"),
        (saved(np.array([0.1, np.nan]), "WAV", subtype="FLOAT"), "not_finite"),
        (saved(np.array([0.1, -np.inf]), "WAV", subtype="FLOAT"), "not_finite"),
        (saved(np.array([0.1, 1e20]), "WAV", subtype="FLOAT"), "not_finite"),
        (saved(np.full((10, 65), 0.1), "WAV"), "too_many_channels"),
        (saved(np.full(90_000, 0.1), "WAV", rate=1), "too_long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_audio_has_its_reason(tmp_path, content, expected):
    assert reason(tmp_path, content) == expected


def test_playlist_opens_no_other_file_and_no_connection(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(saved(sound("a"), "WAV"))
    monkeypatch.chdir(tmp_path)
    assert reason(tmp_path, b"ffconcat version 1.0\nfile other.wav\n") == "undecodable"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        assert reason(tmp_path, playlist.encode()) == "undecodable"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_facts_are_of_the_channels_mean(tmp_path):
    soundfile.write(tmp_path / "a.wav", [[1.0, 0.0], [0.25, 0.25]] * 4000, 8000, subtype="FLOAT")
    facts = {"seconds": 1, "sample_rate": 8000, "channels": 2, "peak": 0.5, "rms": 0.15625**0.5, "clipped": 0.25}
    measured = measure_audio(decode(str(tmp_path / "a.wav")))
    del measured["soundprint"], measured["repair"]
    assert measured == pytest.approx(facts)


def test_one_sample_survives_resampling(tmp_path):
    soundfile.write(tmp_path / "a.wav", [0.5], 192_000)
    assert len(audiotok.read_audio(tmp_path / "a.wav", 16_000)[0]) == 1


def test_an_hour_streams_in_the_memory_of_a_few_blocks(tmp_path):
    with soundfile.SoundFile(tmp_path / "hour.wav", "w", 8000, 1, "PCM_U8") as file:
        for _ in range(60):
            file.write(np.full(480_000, 0.25))
    tracemalloc.start()
    count = sum(map(len, resample_to_mono(decode(str(tmp_path / "hour.wav")), 24_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3600 * 24_000
    assert peak < 40e6  # the whole would be 345 MB


def test_spans_are_exact_cuts_from_one_decoding(tmp_path, monkeypatch):
    path = str(tmp_path / "talk.mp3")
    soundfile.write(path, sound("talk", 20), 16_000)
    monkeypatch.setattr("audiotok.audio.decode.BLOCK_SAMPLES", 7000)
    whole = audiotok.read_audio(path)[0]
    decodings = []
    monkeypatch.setattr(references, "decode_file", lambda *arguments: decodings.append(1) or decode_file(*arguments))
    times = [(12.5, 15), (0, 1), (14, 14.25), (0.4375, 0.875), (18, None), (19, 20.3)]
    spans = [AudioRef(path, files.stat(path), start_s=start, end_s=end) for start, end in times]
    opener = AudioOpener(spans)
    for span, (start, end) in zip(spans, times, strict=True):
        cut = np.concatenate([block.mono() for block in opener.blocks(span)])
        assert np.array_equal(cut, whole[int(start * 16_000) : end and int(end * 16_000)])
    assert len(decodings) == 1


def test_decoding_runs_ahead_by_a_bounded_amount():
    made = []

    def stream(name):
        for block in range(50):
            made.append((name, block))
            yield name, block

    streams = read_ahead(map(stream, range(100)), threads=1)
    assert next(next(streams)) == (0, 0)
    time.sleep(0.3)
    assert sorted(made) == [(0, 0), (0, 1), (1, 0), (2, 0)]
    assert [list(blocks) for blocks in streams] == [[(name, block) for block in range(50)] for name in range(1, 100)]
