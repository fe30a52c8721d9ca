"""Our Mimi encoder gives the same tokens as transformers does."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MimiModel

import audiotok
from tests.support.corpus import DATA, from_hub, needs_data, sound
from tests.support.references import agreement, mimi_tokens

RATE = 24_000


def reference(folder, clips, codebooks=None):
    tokens = mimi_tokens(MimiModel.from_pretrained(folder).eval(), clips, codebooks)
    assert len(np.unique(np.concatenate(tokens)[:, 0])) > 10, "constant tokens would let any encoder pass"
    return tokens


def real_clips():
    paths = [*sorted(DATA.glob("speech/librispeech/*/*.flac"))[:2], *sorted(DATA.glob("sounds/esc10/*/*.ogg"))[::20]]
    clips = [audiotok.read_audio(path, RATE)[0] for path in paths]
    assert max(map(len, clips)) > 10 * RATE
    return clips


@pytest.mark.slow
def test_last_frames_equal_transformers_wherever_a_clip_ends(tiny_mimi):
    edges = [edge + step for edge in (4, 20, 120, 960, 1920, 3840, 7680, 64 * 1920) for step in (-1, 0, 1)]
    lengths = [1, *edges, *np.random.default_rng(0).integers(1, 30_000, 40)]
    clips = [sound(length, 6, RATE)[:length] for length in lengths]
    ours, theirs = audiotok.load_codec(tiny_mimi).encode(clips), reference(tiny_mimi, clips)
    assert [len(tokens) for tokens in ours] == [-(-length // 1920) for length in lengths]
    assert agreement(ours, theirs) >= 0.999
    assert agreement([tokens[-1:] for tokens in ours], [tokens[-1:] for tokens in theirs]) >= 0.999


def test_clip_longer_than_the_attention_window_equals_transformers(tiny_mimi):
    clips = [sound("long", 47.3, RATE)]
    assert agreement(audiotok.load_codec(tiny_mimi).encode(clips), reference(tiny_mimi, clips)) >= 0.999


def test_full_size_equals_transformers(full_mimi):
    clips = [sound(seconds, seconds, RATE) for seconds in (0.03, 1.7, 12.45)]
    assert agreement(audiotok.load_codec(full_mimi, 8).encode(clips), reference(full_mimi, clips, 8)) >= 0.999


@needs_data
def test_full_size_equals_transformers_on_real_audio(full_mimi):
    clips = real_clips()
    assert agreement(audiotok.load_codec(full_mimi).encode(clips), reference(full_mimi, clips)) >= 0.999


@pytest.mark.download
def test_real_weights_equal_transformers():
    folder = from_hub("kyutai/mimi")
    clips = real_clips() if DATA.is_dir() else [sound(seconds, seconds, RATE) for seconds in (3.3, 12.45, 30)]
    assert agreement(audiotok.load_codec("kyutai/mimi", 8).encode(clips), reference(folder, clips, 8)) >= 0.999


def test_tokens_do_not_depend_on_the_thread_count(full_mimi):
    codec, clips = audiotok.load_codec(full_mimi), [sound(seconds, seconds, RATE) for seconds in (0.4, 2.2)]
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(codec.encode(clips))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert agreement(*results) == 1


@pytest.mark.slow
def test_memory_is_flat_in_the_clip_s_length(tiny_mimi):
    script = """
import sys, numpy, psutil, audiotok
codec = audiotok.load_codec(sys.argv[1])
def blocks(count):
    for _ in range(count):
        yield numpy.random.randn(240_000).astype("float32")
        sizes.append(psutil.Process().memory_info().rss)
sizes = []
codec.encode_stream(blocks(120))
print(max(sizes[:12]), max(sizes))
"""
    after_2_minutes, after_20 = map(int, subprocess.check_output([sys.executable, "-c", script, tiny_mimi]).split())
    assert after_20 - after_2_minutes < 20e6  # the samples alone would be 100 MB more


def test_missing_tensor_is_an_error(tiny_mimi, tmp_path):
    weights = shutil.copytree(tiny_mimi, tmp_path / "mimi") / "model.safetensors"
    save_file(
        {name: it for name, it in load_file(tiny_mimi / weights.name).items() if "downsample" not in name}, weights
    )
    with pytest.raises(audiotok.AudiotokError, match=r"no tensor downsample\.conv\.weight"):
        audiotok.load_codec(weights.parent)


@pytest.mark.parametrize(("key", "value"), [("use_causal_conv", False), ("pad_mode", "reflect"), ("audio_channels", 2)])
def test_variant_that_we_would_get_wrong_is_refused(tiny_mimi, tmp_path, key, value):
    config = shutil.copytree(tiny_mimi, tmp_path / "mimi") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    with pytest.raises(audiotok.AudiotokError, match=key):
        audiotok.load_codec(config.parent)
