"""Synthesize simple imitations of everyday sounds for the demo.

Each synthesizer takes the time of every sample in seconds, a factor that multiplies its frequencies, and a random
number generator. It returns mono samples at `RATE_HZ`, at no particular level.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Wave = NDArray[np.float64]

RATE_HZ = 24_000


def _oscillator(frequency_hz: Wave) -> Wave:
    """Return a sine wave that has the given frequency at each sample."""
    return np.sin(2 * np.pi * np.cumsum(frequency_hz) / RATE_HZ)


def _decaying_partials(time_s: Wave, base_hz: float, ratios: list[float], decay_rate: float) -> Wave:
    """Return a sum of fading sine waves at `base_hz` times each ratio. Higher ones are weaker and fade sooner."""
    partials = [
        np.sin(2 * np.pi * base_hz * ratio * time_s) * np.exp(-decay_rate * ratio * time_s) / ratio for ratio in ratios
    ]
    return np.asarray(np.sum(partials, axis=0))


def band_pass(wave: Wave, low_hz: float, high_hz: float) -> Wave:
    """Return a wave with all its frequencies below `low_hz` and above `high_hz` removed."""
    frequencies_hz = np.fft.rfftfreq(len(wave), 1 / RATE_HZ)
    in_band = (frequencies_hz >= low_hz) & (frequencies_hz <= high_hz)
    return np.fft.irfft(np.fft.rfft(wave) * in_band, len(wave))


def bell(time_s: Wave, pitch: float, _rng: Generator) -> Wave:
    """Return a bell that is struck every 1.5 seconds."""
    bell_ratios = [0.5, 1, 1.19, 1.5, 2, 2.74, 3.76]
    return _decaying_partials(time_s % 1.5, 330 * pitch, bell_ratios, decay_rate=1.6)


def string(time_s: Wave, pitch: float, _rng: Generator) -> Wave:
    """Return a plucked string that repeats a major arpeggio, with one note every 0.4 seconds."""
    note_index = (time_s / 0.4).astype(int) % 4
    semitones = np.array([0, 4, 7, 12])[note_index]
    note_hz = 196 * pitch * 2 ** (semitones / 12)
    return _decaying_partials(time_s % 0.4, note_hz, [1, 2, 3, 4, 5, 6, 7], decay_rate=4)


def siren(time_s: Wave, pitch: float, _rng: Generator) -> Wave:
    """Return a slightly distorted tone that sweeps up and down 0.7 times a second."""
    frequency_hz = pitch * (800 + 300 * np.sin(2 * np.pi * 0.7 * time_s))
    return np.tanh(2 * _oscillator(frequency_hz))


def bird(time_s: Wave, pitch: float, _rng: Generator) -> Wave:
    """Return bursts of four falling chirps of 0.18 seconds each, with a pause after each burst."""
    chirp_progress = time_s % 0.18 / 0.18  # from 0 to 1
    tone = _oscillator(pitch * (3600 - 1400 * chirp_progress))
    envelope = np.sin(np.pi * chirp_progress) ** 4
    is_singing = time_s % 1.08 < 0.72
    return np.asarray(tone * envelope * is_singing)


def drum(time_s: Wave, pitch: float, rng: Generator) -> Wave:
    """Return a kick drum every half second, with a snare on every second beat."""
    since_kick_s = time_s % 0.5
    since_snare_s = (time_s + 0.5) % 1
    kick = _oscillator(pitch * (55 + 140 * np.exp(-35 * since_kick_s))) * np.exp(-9 * since_kick_s)
    snare = band_pass(rng.normal(size=len(time_s)), 1500, 8000) * np.exp(-30 * since_snare_s)
    return np.asarray(kick + 0.5 * snare)


def wind(time_s: Wave, pitch: float, rng: Generator) -> Wave:
    """Return low-pitched noise that swells every two seconds."""
    noise = band_pass(rng.normal(size=len(time_s)), 150 * pitch, 700 * pitch)
    gusts = 1.2 + np.sin(2 * np.pi * 0.5 * time_s)
    return np.asarray(noise * gusts)


def rain(time_s: Wave, pitch: float, rng: Generator) -> Wave:
    """Return random clicks over a faint hiss."""
    amplitudes = rng.normal(size=len(time_s))
    is_drop = rng.random(len(time_s)) < 0.004
    hiss = 0.02 * rng.normal(size=len(time_s))
    return band_pass(amplitudes * is_drop + hiss, 900 * pitch, 7000 * pitch)


def telephone(time_s: Wave, pitch: float, _rng: Generator) -> Wave:
    """Return a trill between two tones, which rings for 0.8 seconds and pauses for 0.4."""
    frequency_hz = pitch * np.where(time_s % 0.1 < 0.05, 1000.0, 1300.0)
    is_ringing = time_s % 1.2 < 0.8
    return np.asarray(_oscillator(frequency_hz) * is_ringing)


# Each sound has a synthesizer and two caption templates, in which {} stands for a word such as "low-pitched".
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
