"""Our SNAC equals its makers' package, beyond the contract that all codecs keep."""

import tracemalloc
from itertools import repeat

import numpy as np
import pytest
import torch

import audiotok
from audiotok.models.networks.depthwise import Depthwise
from audiotok.models.networks.depthwise_cpu import CompiledDepthwise
from audiotok.models.networks.snac import encoder
from audiotok.models.networks.weights import Weights
from tests.support.corpus import sound
from tests.support.references import agreement
from tests.support.snacs import NARROW, in_frames, save_snac, snac_tokens


def clips_of(rate, *lengths):
    return [sound(length, length / rate + 1, rate)[:length] for length in lengths]


@pytest.mark.slow
@pytest.mark.parametrize(("khz", "slots"), [(24, 7), (32, 15), (44, 15)])
def test_full_size_tokens_equal_the_makers_to_the_last_frame(tmp_path, khz, slots):
    plain, codec = save_snac(tmp_path, khz, older_names=khz == 32), audiotok.load_codec(tmp_path)
    clips = clips_of(codec.geometry.sample_rate_hz, 1, 12_288, 12_289, 50_001)
    ours, theirs = codec.encode(clips), snac_tokens(plain, clips)
    assert (codec.geometry.codebooks, codec.geometry.sample_rate_hz // 1000) == (slots, khz)
    assert len(np.unique(np.concatenate(ours))) > 150
    assert agreement(ours, theirs) >= 0.999
    assert agreement([it[-1:] for it in ours], [it[-1:] for it in theirs]) == 1


@pytest.mark.parametrize("khz", [24, 44])
@pytest.mark.slow
def test_pieces_and_packs_change_no_token(tmp_path, monkeypatch, khz):
    monkeypatch.setattr(encoder, "CHUNK_FRAMES", 8)
    plain, codec = save_snac(tmp_path, khz, **NARROW), audiotok.load_codec(tmp_path)
    clips = clips_of(24_000, 5, 8 * 2048, 8 * 3072 + 1, 100_000, 30_000)
    assert agreement(codec.encode(clips), theirs := snac_tokens(plain, clips)) >= 0.999
    packed = codec._build(Weights("", codec._readers(), "cpu", packed=True))
    assert agreement(together := list(packed.encode([it] for it in clips)), theirs) >= 0.999
    packed.pack_frames = 20
    _, *others = packed.encode([it] for it in [np.full(50, np.inf, np.float32), *clips[::-1]])
    assert agreement(others[::-1], together) == 1


@pytest.mark.parametrize(("channels", "dilation"), [(3, 1), (48, 9), (400, 3)])
def test_compiled_loops_equal_the_plain_ones(channels, dilation):
    torch.manual_seed(0)
    x, alpha = torch.randn(301, channels) * torch.logspace(-3, 2, 301)[:, None], torch.rand(channels) * 3
    alpha[0] = 0
    for plain in (Depthwise(alpha), Depthwise(alpha, torch.randn(7, channels) / 3, alpha - 1, dilation, alpha.flip(0))):
        ours, exact = CompiledDepthwise(plain)(x), plain(x.double())
        assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max() < 2e-6


@pytest.mark.parametrize("khz", [24, 44])
def test_decoding_is_the_makers_with_the_same_noise_each_time(tmp_path, khz):
    plain, codec = save_snac(tmp_path, khz, older_names=True, **NARROW), audiotok.load_codec(tmp_path)
    with torch.inference_mode():
        levels = plain.encode(torch.from_numpy(sound("a", 1))[None, None])
        torch.manual_seed(0)
        theirs = plain.decode(levels)[0, 0].numpy()
    [tokens] = in_frames(levels)
    np.testing.assert_allclose(codec.decode(tokens), theirs, atol=1e-4)
    assert len(codec.decode(tokens[:3])) == 3 * codec.geometry.frame_samples  # as when frames were dropped
    state = torch.get_rng_state()
    codec.decode(tokens)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_an_hour_goes_through_in_the_pieces_of_a_minute(tiny_snac, monkeypatch):
    codec, longest, minute = audiotok.load_codec(tiny_snac), [], sound("a", 60, 24_000)

    def run(pack, _state):
        longest.append(sum(piece.frames for piece in pack))
        return torch.zeros(longest[-1], 7)

    monkeypatch.setattr(codec._encoder, "run", run)
    peaks = []
    for minutes in (10, 60):
        tracemalloc.start()
        assert len(codec.encode_stream(repeat(minute, minutes))) == -(-minutes * len(minute) // 2048)
        peaks.append((max(longest), tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    assert peaks[1][0] == peaks[0][0]
    assert peaks[1][1] < peaks[0][1] + 3e6  # the tokens themselves, against 346 MB of samples
