"""Seeking gives the span that decoding from the start gives."""

import av
import numpy as np
import pytest
import soundfile

import audiotok
from audiotok.audio import seeking
from audiotok.audio.references import AudioRef
from audiotok.io import files
from tests.support.corpus import voice

RATE_HZ = 16_000


def write_with_ffmpeg(path, samples, codec):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, RATE_HZ, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = RATE_HZ
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "m4a", "mka"])
def test_span_is_the_same_as_without_seeking(tmp_path, monkeypatch, suffix):
    path = str(tmp_path / f"talk.{suffix}")
    samples = 0.5 * voice("talk", 8)
    if suffix in ("m4a", "mka"):
        write_with_ffmpeg(path, samples, "aac")
    else:
        soundfile.write(path, samples, RATE_HZ)
    plain, _ = audiotok.read_audio(path)
    monkeypatch.setattr(seeking, "MIN_SEEK_SECONDS", 1)
    recording = AudioRef(path, files.stat(path))
    assert not len(seeking.read_for_listening(recording, 20, 21)[0])

    if suffix != "mka":  # Only this format has to be decoded from its start.
        monkeypatch.delattr(seeking, "_decode_from_start")
    span, rate_hz = seeking.read_for_listening(recording, 5.25, 6.5)
    assert rate_hz == RATE_HZ
    np.testing.assert_allclose(span, plain[84_000:104_000], atol=0 if suffix in ("wav", "flac", "mka") else 0.01)


def test_channel_is_chosen(tmp_path):
    path = str(tmp_path / "call.wav")
    soundfile.write(path, np.tile([0.25, -0.5], (RATE_HZ, 1)), RATE_HZ)
    span, _ = seeking.read_for_listening(AudioRef(path, files.stat(path), channel=1), 0, 0.5)
    assert span.tolist() == [-0.5] * 8000
