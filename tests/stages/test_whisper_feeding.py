"""Whisper's worker gets its windows ready-made, and never waits for a token. Neither changes a transcript."""

import numpy as np
import pytest
import torch

from audiotok.models.networks.whisper_pack import LogMel
from audiotok.models.speech import audio_windows
from audiotok.models.speech.audio_windows import window_log_mel, window_of_known_speech
from audiotok.models.speech.greedy_search import GreedySearch
from audiotok.models.speech.vad import FRAME_MS, Vad
from audiotok.models.speech.windows import WINDOW_SAMPLES
from audiotok.pipeline.direct import run_directly
from tests.support import stages
from tests.support.corpus import spoken, voice, whole
from tests.support.seeded import save_whisper
from tests.support.transcription import NOISE, transcriber

# This is the real stage. On the pretended GPU it computes on the CPU, and it cannot do the CPU workers' share.
ON_A_CARD = """
import audiotok
from audiotok.models.speech import audio_windows
from audiotok.stages.transcribe import TranscribeSettings, TranscribeStage


class OnACard(TranscribeStage):
    kind = "card"

    def load(self, device):
        super().load("cpu")
        if device != "cpu":
            audio_windows._shared_vad = audio_windows.split_into_windows = None


@audiotok.register_stage("card")
class Settings(TranscribeSettings):
    def build(self, pins):
        stage, _ = super().build(pins)
        return [OnACard(stage.checkpoint, stage.vad_digest, stage.language, stage.traits, shows_confidence=True)]
"""


@pytest.mark.slow
def test_cpu_workers_find_the_speech_and_the_features_for_a_gpu(corpus, tiny_whisper, monkeypatch):
    clips = [voice("a", 2), NOISE, spoken(20, 1, 15), 0.01 * voice("b", 1)]
    corpus.name_clips([corpus.clip(f"{index}.wav", samples=clip).name for index, clip in enumerate(clips)])
    (corpus.root / "card.py").write_text(ON_A_CARD)
    keys = {"plugins": "card.py", "stages": {"card": {"model": tiny_whisper}}, "loudness": -23}
    corpus.run(**keys)
    assert sum(bool(clip["transcript"]) for clip in corpus.data()) == 3

    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.one_gpu)
    for recompute in ([], ["card"]):  # with the probe's samples in the cache, and then with none
        summary = run_directly(corpus.recipe(store="on-card", **keys), recompute)
        assert summary["rates"]["card"]["device"] == "cuda"
        assert whole(corpus.root / "on-card") == whole(corpus.store)


@pytest.mark.slow
@pytest.mark.parametrize("ends", [True, False])
def test_running_ahead_changes_no_result_and_the_host_reads_only_finished_rounds(tmp_path, monkeypatch, ends):
    model = transcriber(save_whisper(tmp_path, ends=ends))
    clips = [[voice(index, 0.7 + index / 3)] for index in range(11)]
    languages = [None, "de"] * 6
    expected = list(model.transcribe_in_detail(clips, languages))

    events = []
    advance, start_reading = GreedySearch.advance, GreedySearch.start_reading

    def start_watched_reading(search):
        wait, steps_then = start_reading(search), events.count("step")
        return lambda: events.append(events.count("step") - steps_then) or wait()

    monkeypatch.setattr(GreedySearch, "advance", lambda *arguments: events.append("step") or advance(*arguments))
    monkeypatch.setattr(GreedySearch, "start_reading", start_watched_reading)
    model._decoder.runs_ahead = True
    assert list(model.transcribe_in_detail(clips, languages)) == expected
    steps_queued_at_each_wait = [event for event in events if event != "step"]
    assert steps_queued_at_each_wait.count(4) >= 0.7 * len(steps_queued_at_each_wait) > 2


@torch.inference_mode()
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("sample_count", [1601, 48_000, WINDOW_SAMPLES - 1700, WINDOW_SAMPLES - 100])
def test_features_that_stop_in_the_padding_encode_as_whole_ones_do(tiny_whisper, sample_count, exact):
    network = transcriber(tiny_whisper)._decoder._model
    samples = voice("a", 30)[:sample_count]
    short = window_log_mel(samples, 80)
    padded = window_log_mel(np.pad(samples, (0, WINDOW_SAMPLES - sample_count)), 80)
    windows = [LogMel(features, sample_count // 160) for features in (short, padded)]
    from_short, from_padded = network._embed_audio(windows, exact)[0].chunk(2)
    torch.testing.assert_close(from_short, from_padded, atol=1e-4, rtol=0)
    assert len(short) < len(padded) == 3000 or sample_count > WINDOW_SAMPLES - 1000


@pytest.mark.parametrize("start_ms", [0, 992, 1000, 1020])
def test_speech_that_cut_found_is_recovered_for_a_window(start_ms):
    samples = spoken(2, 1, 2)
    probs = np.concatenate([chunk_probs for _, chunk_probs in Vad().speech_probs([samples])])
    _, strengths = Vad().find_speech([samples])
    own_strengths = strengths[-(-start_ms // FRAME_MS) : 4500 // FRAME_MS]
    [window] = window_of_known_speech([samples[16 * start_ms : 16 * 4500]], start_ms, own_strengths, 80)
    nearest_frames = round(start_ms / FRAME_MS) + np.arange(len(window.speech_probs))
    np.testing.assert_allclose(window.speech_probs[1:-2], probs[nearest_frames[1:-2]], atol=0.02)
    assert window.speech_probs.min() < 0.1 < 0.9 < window.speech_probs.max()


@pytest.mark.slow
def test_cutting_at_sentences_detects_speech_only_once(corpus, tiny_whisper, monkeypatch):
    monkeypatch.setattr(audio_windows, "_shared_vad", None)
    corpus.clip("raw/talk.wav", samples=spoken(3, 1, 3))
    cut = {"sentences": True, "model": tiny_whisper, "min_seconds": 1}
    assert corpus.run(sources=[{"audio": "raw", "cut": cut}])["clips"]
    assert list(corpus.store.glob("results/cut_words-*/*.parquet"))
