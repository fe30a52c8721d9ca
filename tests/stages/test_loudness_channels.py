"""`lufs` is the loudness of a clip's channels as recorded, and the gain is that of their mono mix."""

import numpy as np
import pyloudnorm
import pytest
import soundfile

import audiotok
from tests.support.corpus import DATA, computed, needs_data, plan, voice
from tests.support.releases import SECOND_RELEASE, unpacked
from tests.support.servers import command

RATE = 48_000
LEFT, RIGHT, CENTRE, BASS, SIDE, OTHER_SIDE = (voice(name, 1, RATE) / (1 + at) for at, name in enumerate("abcdef"))
FRONT_AND_SIDES = [LEFT, RIGHT, CENTRE, SIDE, OTHER_SIDE]
SILENCE = np.zeros_like(LEFT)


def reference_lufs(channels, rate=RATE):
    """Return pyloudnorm's loudness. It takes left, right, centre and two surround channels, and no LFE."""
    return pyloudnorm.Meter(rate, "DeMan").integrated_loudness(np.stack(channels, axis=1))


def measure(corpus, channels, name="a.wav", rate=RATE, **options):
    corpus.clip(f"raw/{name}", samples=np.stack(channels, axis=1), rate=rate, **options)
    corpus.run(sources=[{"audio": "raw"}], loudness=-40, stages={})
    return corpus.data()


@pytest.mark.parametrize(
    ("channels", "counted"),
    [
        pytest.param([LEFT, LEFT], None, id="equal"),
        pytest.param([LEFT, RIGHT], None, id="different"),
        pytest.param([LEFT, -0.8 * LEFT], None, id="out of phase"),
        pytest.param([SILENCE, LEFT], None, id="one silent"),
        pytest.param(FRONT_AND_SIDES, None, id="5.0"),
        pytest.param([LEFT, RIGHT, SIDE, CENTRE], [LEFT, RIGHT, SILENCE, SIDE, CENTRE], id="quad"),
        pytest.param([LEFT, RIGHT, CENTRE, 4 * BASS, SIDE, OTHER_SIDE], FRONT_AND_SIDES, id="5.1"),
        pytest.param([LEFT, SILENCE, CENTRE, 4 * BASS, RIGHT, SILENCE, SIDE, OTHER_SIDE], FRONT_AND_SIDES, id="7.1"),
    ],
)
@pytest.mark.slow
def test_lufs_is_that_of_the_channels_and_the_gain_is_that_of_the_mix(corpus, channels, counted):
    [clip] = measure(corpus, channels, subtype="FLOAT")
    assert clip["lufs"] == pytest.approx(reference_lufs(counted or channels), abs=0.01)
    assert clip["gain_db"] == pytest.approx(-40 - reference_lufs([np.mean(channels, axis=0)]), abs=0.02)


@pytest.mark.parametrize("rate", [16_000, 44_100, 96_000])
@pytest.mark.slow
def test_channels_are_measured_at_any_rate(corpus, rate):
    channels = [voice("a", 9, rate), voice("b", 9, rate)]  # long enough for several blocks
    [clip] = measure(corpus, channels, rate=rate)
    assert clip["lufs"] == pytest.approx(reference_lufs(channels, rate), abs=0.15)


def test_vorbis_has_its_lfe_last(corpus):
    [clip] = measure(corpus, [LEFT, CENTRE, RIGHT, SIDE, OTHER_SIDE, 4 * BASS], "a.ogg")
    decoded, _ = soundfile.read(clip["audio"])
    assert clip["lufs"] == pytest.approx(reference_lufs(decoded.T[:5]), abs=0.01)


def test_selected_channel_is_measured_alone(corpus):
    corpus.clip("a.wav", samples=np.stack([LEFT, RIGHT], axis=1), rate=RATE)
    corpus.run(sources=[{"audio": "a.wav", "channel": 1}], loudness=-40, stages={})
    assert corpus.data()[0]["lufs"] == pytest.approx(reference_lufs([RIGHT]), abs=0.01)


def test_clip_with_sound_only_in_the_lfe_has_a_gain_and_no_lufs(corpus):
    [clip] = measure(corpus, [SILENCE, SILENCE, SILENCE, LEFT, SILENCE, SILENCE])
    assert clip["lufs"] is None
    assert clip["gain_db"] == pytest.approx(-40 - reference_lufs([LEFT / 6]), abs=0.02)


@pytest.mark.parametrize(("right", "scale", "reason"), [(-LEFT, 1, "inverted_channels"), (RIGHT, 1e-5, "silent")])
@pytest.mark.slow
def test_clip_whose_mix_is_silent_is_rejected(corpus, right, scale, reason):
    corpus.clip("raw/b.wav")
    measure(corpus, [scale * LEFT, scale * right], subtype="FLOAT")
    assert corpus.reasons() == {1: reason}


@pytest.mark.slow
def test_store_of_the_last_release_measures_only_its_clips_with_several_channels(corpus, server):
    corpus.clip("raw/mono.wav", samples=LEFT, rate=RATE)
    corpus.clip("raw/stereo.wav", samples=np.stack([LEFT, RIGHT], axis=1), rate=44_100)
    corpus.clip("call.wav", samples=np.stack([CENTRE, SIDE], axis=1), rate=RATE)
    keys = {"sources": [{"audio": "raw"}, {"audio": "call.wav", "channel": 1}], "loudness": -30}
    released_code = unpacked(SECOND_RELEASE)
    done = command(
        "python", "-m", "audiotok", "run", corpus.recipe(**keys), cwd=released_code, env={"PYTHONPATH": released_code}
    )
    assert done.returncode == 0, done.stderr
    before = {clip["id"]: clip for clip in corpus.data()}

    foreseen = computed(plan(corpus.recipe(**keys)))
    assert foreseen == computed(corpus.run(**keys)) == {"loudness": 1, "loudness_gain": 0, "codec": 0}
    for clip in corpus.data():
        assert clip["gain_db"] == before[clip["id"]]["gain_db"]
        assert (clip["lufs"] == before[clip["id"]]["lufs"]) == ("stereo" not in clip["id"])

    corpus.run(store="clean", **keys)
    clean = audiotok.open_dataset(corpus.root / "clean")
    assert [(clip["lufs"], clip["gain_db"]) for clip in clean] == [(c["lufs"], c["gain_db"]) for c in corpus.data()]


@needs_data
def test_real_stereo_recording(corpus):
    corpus.run(sources=[{"audio": DATA / "cases-speech/lufs-channels/clips"}], loudness=-23, stages={})
    assert corpus.data()[0]["lufs"] == pytest.approx(-25.2, abs=0.1)
