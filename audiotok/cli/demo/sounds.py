"""Small physical models of everyday sounds. Each takes the time of every sample, a pitch and a source of noise."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Wave = NDArray[np.float64]

RATE_HZ = 24_000


def _glide(hz: Wave) -> Wave:
    return np.sin(2 * np.pi * np.cumsum(hz) / RATE_HZ)


def _partials(time: Wave, pitch_hz: float, ratios: list[float], decay: float) -> Wave:
    """Higher partials are weaker and die sooner."""
    waves = [np.sin(2 * np.pi * pitch_hz * ratio * time) * np.exp(-decay * ratio * time) / ratio for ratio in ratios]
    return np.asarray(np.sum(waves, axis=0))


def band_pass(wave: Wave, low_hz: float, high_hz: float) -> Wave:
    hz = np.fft.rfftfreq(len(wave), 1 / RATE_HZ)
    return np.fft.irfft(np.fft.rfft(wave) * ((hz >= low_hz) & (hz <= high_hz)), len(wave))


def bell(time: Wave, pitch: float, _noise: Generator) -> Wave:
    return _partials(time % 1.5, 330 * pitch, [0.5, 1, 1.19, 1.5, 2, 2.74, 3.76], 1.6)


def string(time: Wave, pitch: float, _noise: Generator) -> Wave:
    note_hz = 196 * pitch * 2 ** (np.array([0, 4, 7, 12])[(time / 0.4).astype(int) % 4] / 12)
    return _partials(time % 0.4, note_hz, [1, 2, 3, 4, 5, 6, 7], 4)


def siren(time: Wave, pitch: float, _noise: Generator) -> Wave:
    return np.tanh(2 * _glide(pitch * (800 + 300 * np.sin(2 * np.pi * 0.7 * time))))


def bird(time: Wave, pitch: float, _noise: Generator) -> Wave:
    phase = time % 0.18 / 0.18
    return np.asarray(_glide(pitch * (3600 - 1400 * phase)) * np.sin(np.pi * phase) ** 4 * (time % 1.08 < 0.72))


def drum(time: Wave, pitch: float, noise: Generator) -> Wave:
    beat = time % 0.5
    snare = band_pass(noise.normal(size=len(time)), 1500, 8000) * np.exp(-30 * ((time + 0.5) % 1))
    return _glide(pitch * (55 + 140 * np.exp(-35 * beat))) * np.exp(-9 * beat) + 0.5 * snare


def wind(time: Wave, pitch: float, noise: Generator) -> Wave:
    return band_pass(noise.normal(size=len(time)), 150 * pitch, 700 * pitch) * (1.2 + np.sin(2 * np.pi * 0.5 * time))


def rain(time: Wave, pitch: float, noise: Generator) -> Wave:
    drops = noise.normal(size=len(time)) * (noise.random(len(time)) < 0.004)
    return band_pass(drops + 0.02 * noise.normal(size=len(time)), 900 * pitch, 7000 * pitch)


def telephone(time: Wave, pitch: float, _noise: Generator) -> Wave:
    return np.asarray(_glide(pitch * np.where(time % 0.1 < 0.05, 1000.0, 1300.0)) * (time % 1.2 < 0.8))


SOUNDS: dict[str, tuple[Callable[[Wave, float, Generator], Wave], str, str]] = {
    "bell": (bell, "A {} bell is struck and rings out", "{} metallic chimes fade away"),
    "string": (string, "A {} string is plucked in a rising arpeggio", "{} plucked notes repeat"),
    "siren": (siren, "A {} siren wails up and down", "{} emergency alarm sweeps"),
    "bird": (bird, "A bird sings {} chirps in bursts", "{} tweeting with pauses"),
    "drum": (drum, "A {} kick drum and a snare keep time", "{} steady drum beat"),
    "wind": (wind, "Wind blows in {} gusts", "{} rushing air swells and falls"),
    "rain": (rain, "Rain falls with a {} patter", "{} raindrops tap on a roof"),
    "telephone": (telephone, "A telephone rings with a {} trill", "{} electronic ringing starts and stops"),
}
