"""Mel images equal those of diffusers, and dMel's tokens follow its paper."""

import librosa
import numpy as np
import pytest
import soundfile

import audiotok
from tests.support.corpus import needs_data, real_paths, sound
from tests.support.references import diffusers_mel

pytestmark = pytest.mark.usefixtures("quick_librosa")


def assert_equal_to_diffusers(paths, **settings):
    theirs = diffusers_mel(**settings)
    for path in paths:
        ours = audiotok.mel_image(path, **settings)
        assert ours.dtype == np.uint8
        difference = np.abs(ours.astype(int) - theirs(path))
        assert difference.max() <= 1, path
        assert (difference == 0).mean() >= 0.999, path


@pytest.mark.parametrize(
    ("seconds", "rate", "channels"), [(0.004, 22_050, 1), (3, 16_000, 1), (17.83, 22_050, 1), (40, 48_000, 2)]
)
@pytest.mark.slow
def test_image_equals_diffusers(tmp_path, seconds, rate, channels):
    soundfile.write(tmp_path / "a.wav", np.stack([sound(at, seconds, rate) for at in range(channels)], 1), rate)
    assert audiotok.mel_image(tmp_path / "a.wav").shape == (256, 384)
    assert_equal_to_diffusers([tmp_path / "a.wav"])


@pytest.mark.slow
def test_other_settings_equal_diffusers(tmp_path):
    soundfile.write(tmp_path / "a.flac", sound("a", 3), 16_000)
    settings = {"x_res": 100, "y_res": 64, "sample_rate": 32_000, "n_fft": 1024, "hop_length": 320, "top_db": 60}
    assert_equal_to_diffusers([tmp_path / "a.flac"], **settings)


def test_silence_is_all_255(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(1000), 16_000)
    assert (audiotok.mel_image(tmp_path / "a.wav") == 255).all()


@needs_data
def test_every_real_clip_equals_diffusers():
    paths = real_paths("speech") + real_paths("sounds")
    assert len(paths) == 242
    assert_equal_to_diffusers(paths)


@pytest.mark.parametrize("count", [513, 8000, 102_400, 102_401, 330_000])
def test_dmel_follows_the_paper(count):
    samples = sound(count, 21)[:count]
    spectrum = np.abs(librosa.stft(samples, n_fft=1024, win_length=800, hop_length=400, pad_mode="reflect"))
    bands = np.log10(librosa.filters.mel(sr=16_000, n_fft=1024, n_mels=80, fmin=80, fmax=7600) @ spectrum.clip(1e-5))
    nearest = np.abs(bands.T[:, :, None] - np.linspace(-7, 2, 16)).argmin(axis=2)
    [tokens] = audiotok.load_codec("dmel").encode([samples])
    assert tokens.shape == (1 + count // 400, 80)
    assert (tokens == nearest).mean() >= 0.9999
