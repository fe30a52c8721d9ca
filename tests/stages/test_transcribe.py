"""These tests check transcripts, and what a run does with them. The tiny Whisper's letters mean nothing."""

import json
from contextlib import closing

import jiwer
import numpy as np
import pytest
import torch
import transformers

import audiotok
from audiotok.audio.whisper_features import whisper_features
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.networks import whisper
from audiotok.models.networks.weights import Weights
from audiotok.models.speech.error_rates import ErrorRates
from audiotok.models.speech.whisper_decoder import ends_in_loop
from audiotok.models.speech.whisper_model import WhisperTraits
from audiotok.models.speech.windows import WINDOW_SAMPLES, split_into_windows
from audiotok.pipeline.summary import summary_lines
from audiotok.runtime.workers.jobs import PickledStage
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.stages.transcribe import TranscribeStage
from tests.support.corpus import DMEL, computed, plan, spoken, voice
from tests.support.seeded import save_whisper
from tests.support.transcription import NOISE, transcriber


@pytest.fixture
def talks(corpus, tiny_whisper):
    """Return a corpus of four clips. It also has the model's transcript of each, and a way to set their captions."""
    names = [corpus.clip(f"{at}.wav", samples=voice(at, 1 + at)).name for at in range(4)]
    clips = [[audiotok.read_audio(corpus.root / name)[0]] for name in names]
    corpus.said = [it.text for it in transcriber(tiny_whisper).transcribe(clips)]
    assert len(set(corpus.said)) == 4
    corpus.stages = DMEL | {"transcribe": {"model": tiny_whisper}}
    corpus.caption = lambda *texts: corpus.table("clips.csv", "path,text", zip(names, texts, strict=False))
    return corpus


@torch.inference_mode()
@pytest.mark.parametrize(("seconds", "exact"), [(29.5, False), (3, True)])
def test_networks_equal_transformers_where_no_padding_is_thinned(tiny_whisper, seconds, exact):
    model, samples = transformers.WhisperForConditionalGeneration.from_pretrained(tiny_whisper), voice("a", seconds)
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt").input_features
    with whisper_features([np.pad(samples, (0, WINDOW_SAMPLES - len(samples)))], 80) as ours:
        np.testing.assert_allclose(ours.between(0, ours.frames).T, features[0], atol=2e-3)
    tokens = [257, 258, 262, 263, 70, 71]
    network = whisper.Whisper(
        Weights("", {n: lambda t=t: t for n, t in model.state_dict().items()}, "cpu"), model.config
    )
    heard = network.encode(features[0].T, len(samples) // 160, exact)
    logits = torch.cat([network.step([heard], [token]) for token in tokens])
    torch.testing.assert_close(
        logits, model(features, decoder_input_ids=torch.tensor([tokens])).logits[0], atol=1e-3, rtol=0
    )


def test_no_bit_of_a_clip_s_logits_depends_on_its_batch(tiny_whisper, monkeypatch):
    clips, it, seen = [voice(at, 0.7 + at / 3) for at in range(11)], transcriber(tiny_whisper), []
    step = whisper.Whisper.step

    def watched(*arguments):
        logits = step(*arguments)
        seen.extend(row.numpy().tobytes() for row in logits)
        return logits

    monkeypatch.setattr(whisper.Whisper, "step", watched)
    alone = [next(it.transcribe([[clip]])) for clip in clips]
    rows, seen[:] = sorted(seen), []
    assert list(it.transcribe(np.array_split(clip, 3) for clip in reversed(clips))) == alone[::-1]
    assert sorted(seen) == rows
    assert len(set(rows)) == len(rows) > 100  # so no two clips are heard alike


def test_long_clip_is_heard_whole_in_windows_that_end_in_its_pauses(tiny_whisper):
    samples = spoken(24, 0.5, 27, 0.5, 12)
    windows = list(split_into_windows(np.array_split(samples, 7)))
    np.testing.assert_array_equal(np.concatenate(windows), samples)
    np.testing.assert_allclose(np.cumsum(list(map(len, windows))) / 16_000, [24.25, 51.75, 64], atol=0.25)
    whole, *parts = transcriber(tiny_whisper).transcribe([it] for it in (samples, *windows))
    assert whole.text == " ".join(it.text for it in parts)


def test_loop_is_a_phrase_many_times_over_and_not_a_word_said_a_few_times():
    assert all(ends_in_loop([1, 2, *[*range(period)] * repeats]) for period, repeats in ((1, 32), (3, 11), (12, 4)))
    assert not any(ends_in_loop([1, 2, *[*range(period)] * repeats]) for period, repeats in ((1, 20), (2, 8), (12, 3)))


def test_error_rates_forgive_case_punctuation_and_spelled_numbers_and_nothing_else():
    rates = ErrorRates({"colour": "color"})
    assert rates.cer_and_wer("Mr. Lee\u2019s 21 (red) colour [laughs]!", "mister lee's twenty one red color", "en") == (
        0,
        0,
    )
    meant, heard = "the cat sat on the mat", "a cat sat the mats"
    assert rates.cer_and_wer(meant, heard, "en") == pytest.approx(
        (jiwer.cer(meant, heard), jiwer.wer(meant, heard)), abs=1e-6
    )
    assert rates.cer_and_wer("காலை, வணக்கம்.", "கோலை வணக்கம்", "ta")[1] == 0.5  # only a vowel sign differs
    assert [
        rates.cer_and_wer(*it, "en")[0] for it in (("...", ""), ("...", "a"), ("a", ""), ("9" * 5000, "9" * 5000))
    ] == [
        0,
        1,
        1,
        0,
    ]


@pytest.mark.slow
def test_clip_with_no_caption_takes_its_transcript_and_one_with_a_caption_is_held_to_it(talks):
    talks.caption("", talks.said[1].upper() + ".", "something else altogether", talks.said[3] + "x")
    summary = talks.run(stages=talks.stages, filters={"where": {"cer": {"max": 0.3}}, "require_caption": True})
    assert (talks.reasons(), computed(summary)["codec"]) == ({3: "where"}, 3)
    bare, right, near = talks.data()
    assert (bare["captions"], bare["model_labelled"], bare["cer"]) == ([talks.said[0]], True, None)
    assert (right["model_labelled"], right["cer"], right["wer"], right["transcript"]) == (False, 0, 0, talks.said[1])
    assert (near["captions"], near["cer"]) == ([talks.said[3] + "x"], pytest.approx(1 / (len(talks.said[3]) + 1), 1e-4))
    assert bare["language"] in ("en", "de", "ta")
    talks.run(stages=talks.stages, filters={"where": {"model_labelled": True}})
    assert len(talks.data()) == 1


@pytest.mark.slow
def test_editing_a_caption_transcribes_nothing(talks):
    talks.caption(*"abcd")
    talks.run(stages=talks.stages)
    talks.caption("a", "b", "", talks.said[3])
    assert computed(plan(talks.recipe_path)) == {"codec": 0, "transcribe": 0, "transcribe_errors": 2}
    assert computed(talks.run(stages=talks.stages)) == {"codec": 0, "transcribe": 0, "transcribe_errors": 2}
    assert [it["captions"] for it in talks.data()][2:] == [[it] for it in talks.said[2:]]


@pytest.mark.slow
def test_stages_and_exports_that_read_captions_get_the_transcript(talks, tiny_clap):
    talks.caption("", "given")
    stages = talks.stages | {"clap": {"model": tiny_clap, "audio": True}}
    keys = {"stages": stages, "filters": {"min_clap_score": -1}, "exports": [{"format": "parquet", "to": "out"}]}
    assert computed(plan(talks.recipe(**keys))) == computed(talks.run(**keys))
    expected = audiotok.load_embedder(tiny_clap).encode_text(talks.said[:1])[1]
    np.testing.assert_array_equal(talks.data()[0]["text_pool"], expected)


def test_noise_and_loops_give_no_caption_and_fail_one_that_is_there(corpus, tmp_path):
    corpus.clip("noise.wav", samples=NOISE)
    corpus.clip("talk.wav", samples=voice("a", 2))
    names = [corpus.clip(f"{at}.flac", samples=it).name for at, it in enumerate((NOISE, voice("a", 2)))]
    corpus.table("clips.csv", "path,text", [["noise.wav", ""], ["talk.wav", ""], *([name, "you"] for name in names)])
    corpus.run(stages={"transcribe": {"model": save_whisper(tmp_path / "endless", ends=False)}})
    assert corpus.reasons() == {1: "no_speech", 2: "transcript_loops"}
    assert [(it["transcript"], it["cer"]) for it in corpus.data()] == [("", 1), ("", 1)]


def test_language_is_a_code_or_a_name_and_an_english_model_needs_none(tiny_whisper, tmp_path):
    def language(*model):
        return next(transcriber(*model).transcribe([[voice("a", 1)]])).language

    assert [language(tiny_whisper, it) for it in ("ta", "german")] == ["ta", "de"]
    assert language(save_whisper(tmp_path, languages=["de"])) == "en"


def test_wrong_model_language_or_column_is_refused_before_any_work(talks, tiny_mimi):
    talks.caption("a")
    for keys, words in (
        ({"stages": {"transcribe": {"model": tiny_mimi}}}, "is not Whisper"),
        ({"stages": {"transcribe": talks.stages["transcribe"] | {"language": "xx"}}}, "it has: de, en, ta"),
        ({"filters": {"where": {"cer": {"max": 1}}}}, "needs `stages: {transcribe: {}}`"),
    ):
        with pytest.raises(audiotok.AudiotokError, match=words):
            talks.run(**keys)
    assert not list(talks.store.glob("results/transcribe*"))


@pytest.mark.slow
def test_plan_tells_what_a_threshold_would_keep_before_any_encoding(talks):
    talks.caption("wrong", *talks.said[1:])

    def recipe(most):
        return talks.recipe(stages=talks.stages, filters={"where": {"cer": {"max": most}}})

    unmeasured = plan(recipe(0.1))
    assert (unmeasured["rows"]["accepted"], "--measure" in unmeasured["warnings"][0]) == (4, True)
    measured = plan(recipe(0.1), measure=True)
    assert (measured["hours"] * 3600, measured["lost_hours"]["where cer"] * 3600) == pytest.approx((9, 1), abs=0.01)
    assert measured["thresholds"]["cer"]["keeps"][-1] == {"value": 0, "share": 0.9}
    assert ("would keep", "9.0 s; where cer costs 1.0 s") in summary_lines(json.loads(json.dumps(measured)))
    assert not [*talks.store.glob("results/codec*"), *talks.store.glob("versions/*")]
    assert plan(recipe(100))["rows"]["accepted"] == 4
    assert computed(talks.run(stages=talks.stages)) == {"codec": 4, "transcribe": 0, "transcribe_errors": 0}


def test_takes_are_mined_by_cer_with_the_lower_winning(talks):
    talks.table("takes.csv", "audio,prompt", [[f"{at}.wav", talks.said[2]] for at in range(4)])
    pairs = {"table": "takes.csv", "mine": {"by": "cer", "against": "each", "chosen_no_worse_than": 0.02}}
    summary = talks.run(sources=[], stages=talks.stages, pairs=pairs, exports=[{"format": "dpo", "to": "out"}])
    assert summary["pairs"]["kept"] == 3
    assert [it["id"] for it in map(json.loads, (talks.root / "out/meta_tr.jsonl").open())][1::2] == ["2.wav"] * 3


def test_report_has_the_costs_and_the_worst_clips_with_caption_beside_transcript(talks, page):
    hostile = "<img src=x onerror=alert(1)> wrong"
    talks.caption(hostile, talks.said[1] + "x", *talks.said[2:])
    keys = {"filters": {"where": {"cer": {"max": 0.3}}}, "exports": [{"format": "report", "to": "page.html"}]}
    talks.run(stages=talks.stages | {"quality": {}}, **keys)
    page.goto((talks.root / "page.html").as_uri())
    assert page.locator("#costs .bar").all_inner_texts() == ["where cer\n\u22121.0 s", "Kept\n9.0 s"]
    for title in ("Character error rate", "Word error rate", "DNSMOS", "Bandwidth in Hz"):
        assert page.get_by_role("img", name=f"Histogram: {title}").count() == 1
    worst_kept, *_, rejected = page.locator("#worst .grid").first.locator(".card").all()
    assert f"caption {talks.said[1]}x\n\ntranscript {talks.said[1]}\n" in worst_kept.inner_text()
    assert all(it in rejected.inner_text() for it in ("rejected: where", hostile, talks.said[0]))
    assert rejected.locator("audio").evaluate("it => it.play().then(() => it.duration)") == pytest.approx(1, abs=0.15)


def test_large_whisper_runs_in_only_as_many_workers_as_memory_holds(monkeypatch):
    monkeypatch.setattr("audiotok.runtime.workers.pool.memory_limit_bytes", lambda: 16 << 30)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setattr(WorkerPool, "usable_gpus", lambda _pool: [])

    def slots(width, encoder_layers, decoder_layers, workers=None):
        config = {"d_model": width, "encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
        traits = WhisperTraits({"en": "en"}, None, False)
        stage = PickledStage.from_stage(TranscribeStage(Checkpoint("", None, [], "", config), "", None, traits))
        with closing(WorkerPool("auto", workers)) as pool:
            return pool.max_parallel_jobs(stage), pool.is_on_gpu(stage)

    assert [slots(384, 4, 4), slots(1280, 32, 4), slots(1280, 32, 4, workers=5)] == [(8, False), (2, False), (5, False)]


def test_filters_on_captions_wait_for_the_transcript(talks):
    talks.caption("", "", "", "")
    own = "audiotok.register_filter('own')(lambda clip, text: 'it' if text in clip['captions'] else None)"
    (talks.root / "own.py").write_text(f"import audiotok\n{own}")
    filters = {"own": talks.said[0], "where": {"captions": {"none_of": talks.said[1].strip()}}}
    talks.run(stages=talks.stages, plugins="own.py", filters=filters)
    assert talks.reasons() == {1: "own", 2: "where"}
