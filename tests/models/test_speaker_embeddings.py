"""Speaker embeddings equal sherpa-onnx's, and the scores and groups that are made from them are right."""

from itertools import combinations

import numpy as np
import pytest
import sherpa_onnx

import audiotok
from audiotok.models.speech.speakers import grouping
from audiotok.models.speech.speakers.embedder import SpeakerEmbedder, unit_length
from audiotok.models.speech.speakers.voice_profile import profile_voice, voice_consistency
from audiotok.steps.speakers.names import ClipVoice, choose_names
from tests.support.corpus import needs_data, real_paths, voice
from tests.support.speaker_graphs import copy_with_metadata, real_embedder, save_random_embedder, talk


def sherpa_embedding(path, samples, rate=16_000):
    """Return the embedding of sherpa-onnx, whose features are those of kaldi-native-fbank."""
    extractor = sherpa_onnx.SpeakerEmbeddingExtractor(sherpa_onnx.SpeakerEmbeddingExtractorConfig(str(path)))
    stream = extractor.create_stream()
    stream.accept_waveform(rate, samples)
    stream.input_finished()
    return unit_length(np.array(extractor.compute(stream)))


NEMO = {"framework": "nemo", "feat_dim": 64, "window_size_ms": 20, "window_stride_ms": 10, "window_type": "hann"}


@pytest.mark.parametrize(
    "metadata",
    [
        {"framework": "3d-speaker", "normalize_samples": 1, "feature_normalize_type": "global-mean"},
        {"framework": "3d-speaker", "normalize_samples": 1, "sample_rate": 8000},
        {"framework": "wespeaker", "normalize_samples": 0},
        NEMO | {"feature_normalize_type": "per_feature"},
    ],
)
def test_embedding_equals_sherpa_onnx_s_for_each_family_of_model(tmp_path, metadata):
    path = save_random_embedder(tmp_path / "model.onnx", **metadata)
    rate = metadata.get("sample_rate", 16_000)
    samples = voice("anyone", 1.234, rate)
    embedding, _ = profile_voice(SpeakerEmbedder(path), np.array_split(samples, 5))
    np.testing.assert_allclose(embedding, sherpa_embedding(path, samples, rate), atol=1e-3)


@needs_data
def test_real_model_s_embedding_equals_sherpa_onnx_s(tmp_path):
    path = copy_with_metadata(real_embedder(), tmp_path / "model.onnx", language="any")
    samples = audiotok.read_audio(real_paths("speech", "librispeech/533")[1], 16_000)[0]
    embedding, consistency = profile_voice(SpeakerEmbedder(path), [samples])
    np.testing.assert_allclose(embedding, sherpa_embedding(path, samples), atol=1e-4)
    assert consistency > 0.5


@pytest.mark.parametrize(
    ("turns", "is_one_voice"),
    [
        ([("ann", 0, 2), ("ann", 5, 7)], True),  # A long pause is no second voice.
        ([("ann", 0, 4), ("bob", 4, 6)], False),
        ([("ann", 0, 3), ("bob", 3, 6), ("ann", 6, 9)], False),
    ],
)
def test_consistency_is_low_wherever_in_a_clip_the_voice_changes(tiny_embedder, turns, is_one_voice):
    _, consistency = profile_voice(SpeakerEmbedder(tiny_embedder), [talk(*turns)])
    assert consistency > 0.9 if is_one_voice else consistency < 0.4


def test_clip_of_any_length_has_an_embedding_and_a_long_one_is_checked_whole(tiny_embedder):
    embedder = SpeakerEmbedder(tiny_embedder)
    ann = talk(("ann", 0, 5))[:80_000]
    for length in (1, 300, 16_000):
        embedding, consistency = profile_voice(embedder, [ann[5 : 5 + length]])
        assert (np.linalg.norm(embedding), consistency) == (pytest.approx(1), None)
    assert profile_voice(embedder, [*[ann] * 6, ann[:10]]).consistency > 0.9
    assert profile_voice(embedder, [*[ann] * 6, talk(("bob", 0, 3))]).consistency < 0.4


@pytest.mark.parametrize("count", [2, 3, 9])
def test_consistency_equals_a_search_of_every_run(count):
    windows = unit_length(np.random.default_rng(count).normal(0.5, 1, (count, 6)))
    runs = [windows[first:end].sum(axis=0) for first, end in combinations(range(count + 1), 2) if end - first < count]
    expected = min(unit_length(run) @ unit_length(windows.sum(axis=0) - run) for run in runs)
    assert voice_consistency(windows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("block_clips", [1, 7, 500])
def test_groups_are_the_voices_in_the_order_in_which_they_are_heard(monkeypatch, block_clips):
    monkeypatch.setattr(grouping, "BLOCK_CLIPS", block_clips)
    rng = np.random.default_rng(0)
    people = rng.integers(0, 6, 60).tolist()
    embeddings = unit_length(np.eye(32)[people] + rng.normal(0, 0.08, (60, 32)))
    assert grouping.group_by_voice(embeddings, 0.4) == [list(dict.fromkeys(people)).index(one) for one in people]


def test_faint_match_is_named_only_if_most_of_its_group_is_and_two_voices_never_are():
    clips = {
        ClipVoice("tara", 0.7, 0.8, "first", 20): "tara",
        ClipVoice("tara", 0.4, 0.8, "first", 3): "tara",
        ClipVoice("tara", 0.2, 0.8, "first", 3): "first",
        ClipVoice("leo", 0.4, 0.8, "first", 3): "first",
        ClipVoice("tara", 0.7, 0.1, "first", 3): "first",
        ClipVoice("tara", 0.4, 0.8, "second", 9): "second",
        ClipVoice("tara", 0.5, None, "second", 3): "tara",
        ClipVoice("tara", 0.49, 0.8, None, 3): None,
        ClipVoice(None, None, 0.8, "third", 3): "third",
    }
    assert choose_names(list(clips), min_similarity=0.5) == list(clips.values())
