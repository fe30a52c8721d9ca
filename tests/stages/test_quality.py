"""DNSMOS, bandwidth and loudness equal their references."""

import numpy as np
import pyloudnorm
import pytest
import soxr

import audiotok
from audiotok.audio.lufs import loudness_and_peak
from audiotok.models.speech import dnsmos
from audiotok.stages.quality import BandwidthStage, DnsmosStage
from tests.support.corpus import DMEL, computed, plan, sound, spoken, voice, whole

EAR = "import audiotok\naudiotok.register_stage('ear', rate_hz={})(lambda samples: {{'heard': samples}})"


@pytest.mark.parametrize("seconds", [0.7, 11.3, pytest.param(28, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("quick_librosa")
@pytest.mark.slow
def test_dnsmos_equals_microsoft_s_script(seconds, monkeypatch):
    from speechmos import dnsmos as script

    monkeypatch.setattr(dnsmos, "WINDOWS_AT_ONCE", 4)
    samples = voice(seconds, seconds) + np.linspace(0, 0.1, round(seconds * 16_000), dtype="f") * sound("", seconds)
    (stage := DnsmosStage(background=True)).load("cpu")
    theirs = script.run(samples, 16_000)
    expected = {"dnsmos": theirs["ovrl_mos"], "dnsmos_sig": theirs["sig_mos"], "dnsmos_bak": theirs["bak_mos"]}
    assert stage.process_clip(iter([samples])) == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_background_scores_come_only_when_asked_for_and_turning_them_off_scores_nothing(corpus):
    corpus.captioned(1)
    filters = {"where": {"dnsmos_bak": {"min": 0}}}
    with pytest.raises(audiotok.AudiotokError, match="background: true"):
        corpus.run(stages={"quality": {}}, filters=filters)
    corpus.run(stages={"quality": {"background": True}}, filters=filters)
    [with_background] = corpus.data()
    assert computed(corpus.run(stages={"quality": {}})) == {"quality": 0, "quality_bandwidth": 0}
    [plain] = corpus.data()
    assert (set(with_background) - set(plain), plain["dnsmos"]) == (
        {"dnsmos_sig", "dnsmos_bak"},
        with_background["dnsmos"],
    )


@pytest.mark.slow
def test_bandwidth_shows_the_rate_that_a_clip_once_had(corpus):
    noise = np.random.default_rng(0).normal(0, 0.1, 44_100)
    for rate in (8000, 16_000, 44_100):
        corpus.clip(
            f"raw/{rate:05}.wav", samples=soxr.resample(soxr.resample(noise, 44_100, rate), rate, 44_100), rate=44_100
        )
    corpus.run(sources=[{"audio": "raw"}], stages={"quality": {}}, filters={"where": {"bandwidth_hz": {"min": 4500}}})
    assert corpus.reasons() == {1: "where"}
    assert [it["bandwidth_hz"] for it in corpus.data()] == pytest.approx([8000, 22_050], rel=0.03)
    assert BandwidthStage().process_clip(iter([np.ones(3, "f")])) == {"bandwidth_hz": 0}


@pytest.mark.parametrize("seconds", [0.4, 0.77, 23.44])
def test_loudness_equals_pyloudnorm_s_wherever_the_blocks_end(seconds):
    samples = soxr.resample(np.concatenate([spoken(seconds / 2), 0.03 * spoken(seconds / 2)]), 16_000, 48_000)
    expected = pyloudnorm.Meter(48_000, "DeMan").integrated_loudness(samples)  # the standard's very filters
    for blocks in ([samples], np.array_split(samples, 7)):
        assert loudness_and_peak(blocks)[0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.slow
def test_every_stage_hears_the_target_and_nothing_clips(corpus, rate):
    click = 0.01 * voice("c", 2)
    click[8000:8010] = 0.9 * (-1) ** np.arange(10)  # whose true peak lies between the samples
    clips = [0.02 * spoken(2, 1, 2), 2.5 * voice("b", 3), click, 1e-5 * voice("d", 1), voice("e", 0.2)]
    corpus.name_clips([corpus.clip(f"{at}.wav", samples=it, subtype="FLOAT").name for at, it in enumerate(clips)])
    (corpus.root / "ear.py").write_text(EAR.format(rate))
    summary = corpus.run(loudness=-20, plugins=["ear.py"], stages={"ear": {}})
    quiet, loud, peaky, brief = corpus.data()
    for heard in (quiet["heard"], loud["heard"], np.tile(brief["heard"], 5)):
        assert pyloudnorm.Meter(rate).integrated_loudness(heard) == pytest.approx(-20, abs=0.15)
    assert 0.5 < np.abs(peaky["heard"]).max() < 1
    assert peaky["lufs"] + peaky["gain_db"] < -21
    assert summary["warnings"] == [
        "Clips that stay under -20 LUFS, since their peaks would clip: 1, such as clips/2.wav."
    ]
    assert corpus.reasons() == {4: "silent"}


@pytest.mark.slow
def test_recipe_with_no_loudness_keeps_its_results_and_a_new_target_measures_nothing(corpus):
    corpus.captioned(3)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", corpus.clip("other.wav").name]])
    keys = {"pairs": {"table": "votes.csv"}, "stages": DMEL}
    corpus.run(**keys)
    plain = whole(corpus.store)
    foreseen = computed(plan(corpus.recipe(loudness=-30, **keys)))
    assert foreseen == computed(corpus.run(loudness=-30, **keys)) == {"loudness": 4, "loudness_gain": 4, "codec": 4}
    clip = corpus.data()[0]
    samples = audiotok.read_audio(clip["audio"])[0] * np.float32(10 ** (clip["gain_db"] / 20))
    np.testing.assert_array_equal(clip["tokens"], audiotok.load_codec("dmel").encode([samples])[0])
    assert computed(corpus.run(loudness=-35, **keys)) == {"loudness": 0, "loudness_gain": 4, "codec": 4}
    assert computed(corpus.run(**keys)) == {"codec": 0}
    assert whole(corpus.store) == plain
