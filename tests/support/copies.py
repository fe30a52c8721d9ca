"""Make near copies of audio with real encoders."""

import av
import numpy as np
import soundfile
import soxr

import audiotok


def _encoded(path, samples, rate, codec, to_rate, bits_a_second, **options):
    frame = av.AudioFrame.from_ndarray(soxr.resample(samples, rate, to_rate).clip(-1, 1)[None], "flt", "mono")
    frame.sample_rate = to_rate
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, to_rate, layout="mono")
        stream.bit_rate = bits_a_second
        container.mux([*stream.encode(frame), *stream.encode(None)])


def _wav(path, samples, rate, to_rate=None, gain=1.0):
    soundfile.write(path, (gain * soxr.resample(samples, rate, to_rate or rate)).clip(-1, 1), to_rate or rate)


COPIES = {
    "64k.mp3": lambda *it: _encoded(*it, "libmp3lame", 44_100, 64_000),
    "32k-delayed.mp3": lambda *it: _encoded(*it, "libmp3lame", 16_000, 32_000, write_xing="0"),
    "24k.opus": lambda *it: _encoded(*it, "libopus", 48_000, 24_000),
    "8khz.wav": lambda *it: _wav(*it, to_rate=8000),
    "quieter.wav": lambda *it: _wav(*it, gain=0.25),
    "louder.wav": lambda path, samples, rate: _wav(
        path, samples, rate, gain=max(min(2, 1.5 / np.abs(samples).max()), 1.2)
    ),
}


def copy(source, stem, kind):
    path = stem.with_name(f"{stem.name}-{kind}")
    COPIES[kind](path, *audiotok.read_audio(source))
    return path
