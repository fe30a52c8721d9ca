"""Make ONNX graphs with the interfaces of the speaker models, and made-up speakers that those graphs tell apart.

Each speaker hums a faint tone of their own while speaking. The graphs listen for these tones.
"""

import os
from functools import cache

import numpy as np
import onnx
import pytest

from audiotok.models.model_files import ModelUnavailable
from audiotok.models.onnx_models import find_onnx_model
from audiotok.stages.speaker import SpeakerSettings
from tests.support.corpus import voice

RATE_HZ = 16_000
TONE_HZ = {"ann": 4800, "bob": 5700, "cy": 6700}
TONE_LEVEL = 0.01
WIDTH = 16  # of an embedding
_HEADER = '<ir_version: 9, opset_import: ["": 17]>'


def _tone(speaker, length):
    return (TONE_LEVEL * np.sin(2 * np.pi * TONE_HZ[speaker] * np.arange(length) / RATE_HZ)).astype(np.float32)


@cache
def said_by(speaker, seconds, take=0):
    speech = voice((speaker, take), seconds)
    return speech + _tone(speaker, len(speech))


def talk(*turns):
    """Return a recording of turns, each given as (speaker, start in seconds, end in seconds).

    Where two overlap, it has both tones but only the later one's syllables, since Silero takes a mix for noise.
    """
    syllables, tones = np.zeros((2, round((max(end for _, _, end in turns) + 0.5) * RATE_HZ)), np.float32)
    for speaker, start, end in turns:
        speech = said_by(speaker, round(end - start, 3), take=start)
        span = slice(round(start * RATE_HZ), round(start * RATE_HZ) + len(speech))
        syllables[span] = speech - _tone(speaker, len(speech))
        tones[span] += _tone(speaker, len(speech))
    return syllables + tones


def rttm(*turns, recording="talk"):
    line = "SPEAKER {} 1 {:.3f} {:.3f} <NA> <NA> {} <NA> <NA>\n"
    return "".join(line.format(recording, start, end - start, speaker) for speaker, start, end in turns)


def _save(path, text, weights, metadata):
    graph = onnx.parser.parse_model(_HEADER + text)
    for name, array in weights.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array, np.float32), name))
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(graph, path)
    return path


def save_segmenter(path):
    window = np.hanning(991)
    phases = 2 * np.pi * np.outer(list(TONE_HZ.values()), np.arange(991)) / RATE_HZ
    kernels = np.concatenate([np.cos(phases), np.sin(phases)]) * window * 2 / window.sum() / TONE_LEVEL
    is_in_class = np.array([(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1)])
    weights = {
        "kernels": kernels[:, None],
        "pairs": np.vstack([np.eye(3), np.eye(3)]),
        "quarter": 0.25,
        "sharpness": 40,
        "classes": 8 * is_in_class.T + np.random.default_rng(0).normal(0, 0.1, (3, 7)),
    }
    text = """
        segmenter (float[B, C, N] input_values) => (float[B, T, 7] logits) {
            parts = Conv<strides = [270]>(input_values, kernels)
            squares = Mul(parts, parts)
            frames = Transpose<perm = [0, 2, 1]>(squares)
            power = MatMul(frames, pairs)
            excess = Sub(power, quarter)
            sharp = Mul(excess, sharpness)
            activity = Tanh(sharp)
            scores = MatMul(activity, classes)
            logits = LogSoftmax<axis = -1>(scores)
        }"""
    return _save(path, text, weights, {})


def save_embedder(path):
    """Save a graph whose embedding points in a seeded direction for each tone, as far as that tone is heard."""
    low, high = 1127 * np.log1p(np.array([20, 7600]) / 700)
    band_hz = 700 * np.expm1(np.linspace(low, high, 82)[1:-1] / 1127)
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, len(TONE_HZ))))[0].T
    is_at_tone = np.abs(band_hz[:, None] - list(TONE_HZ.values())) < 250
    text = f"""
        embedder (float[N, T, 80] x) => (float[N, {WIDTH}] embedding) {{
            power = Exp(x)
            mean = ReduceMean<axes = [1], keepdims = 0>(power)
            embedding = MatMul(mean, projection)
        }}"""
    metadata = {"framework": "3d-speaker", "sample_rate": RATE_HZ, "output_dim": WIDTH, "normalize_samples": 1}
    return _save(path, text, {"projection": is_at_tone @ directions}, metadata)


def save_random_embedder(path, **metadata):
    """Save a seeded graph that depends on every band of every frame, in the form of the `framework` in `metadata`."""
    bands = metadata.get("feat_dim", 80)
    layers = """
        hidden = MatMul(x, projection)
        waves = Sin(hidden)
        embedding = ReduceMean<axes = [1], keepdims = 0>(waves)"""
    text = f"embedder (float[N, T, {bands}] x) => (float[N, {WIDTH}] embedding) {{ {layers} }}"
    if metadata.get("framework") == "nemo":
        text = f"""
            embedder (float[N, {bands}, T] audio_signal, int64[N] length)
                => (float[N] logits, float[N, {WIDTH}] embedding) {{
                logits = Cast<to = 1>(length)
                x = Transpose<perm = [0, 2, 1]>(audio_signal)
                {layers}
            }}"""
    weights = {"projection": np.random.default_rng(0).normal(0, 0.1, (bands, WIDTH))}
    return _save(path, text, weights, {"sample_rate": RATE_HZ, "output_dim": WIDTH, "language": "none"} | metadata)


def copy_with_metadata(path, to, **metadata):
    """Copy a graph, with the metadata that it lacks. sherpa-onnx ends the process if a key that it reads is missing."""
    graph = onnx.load(path)
    own = {entry.key: entry.value for entry in graph.metadata_props}
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()} | own)
    onnx.save(graph, to)
    return str(to)


def real_graph(model):
    """Return the path of a published graph, or skip the test if the hub does not serve it."""
    try:
        return find_onnx_model(model, None, advice="").paths()[0]
    except (ModelUnavailable, ConnectionError):
        pytest.skip(f"the hub does not serve {model} here")


def real_embedder():
    """Return the path of CAM++: the file that AUDIOTOK_TEST_SPEAKER_MODEL names, or else the default model."""
    return real_graph(os.environ.get("AUDIOTOK_TEST_SPEAKER_MODEL") or SpeakerSettings().model)
