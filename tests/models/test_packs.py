"""These tests run the packed path that a GPU takes, on the CPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import audiotok
from audiotok.errors import BadInput
from audiotok.models.networks import winograd
from audiotok.models.networks.weights import Weights
from audiotok.models.tensors import open_tensors
from tests.support import nemo
from tests.support.corpus import computed, sound
from tests.support.references import agreement
from tests.support.servers import ROOT


def packed(codec, device="cpu"):
    readers = {name: entry.read for name, entry in open_tensors(codec.checkpoint.paths()).items()}
    return codec._build(Weights("model", readers, device, packed=True))


def encode(encoder, clips):
    return list(encoder.encode([clip] for clip in clips))


@pytest.fixture(scope="module", params=["mimi", "nano"])
def case(request, tiny_mimi, tmp_path_factory):
    archive = tmp_path_factory.mktemp("packs") / "a.nemo"
    codec = audiotok.load_codec(
        tiny_mimi if request.param == "mimi" else nemo.write_archive(archive, *nemo.seeded_nano()[1:])
    )
    rate, hop = codec.geometry.sample_rate_hz, codec.geometry.frame_samples
    lengths = [
        1,
        32 * hop,
        hop // 2,
        300 * hop + 5,
        hop // 2 + 1,
        64 * hop - 1,
        *np.random.default_rng(0).integers(1, 20 * hop, 10),
    ]
    clips = [sound(length, length / rate + 1, rate)[:length] for length in lengths]
    return codec, clips, encode(packed(codec), clips)


@pytest.mark.slow
def test_packs_give_the_tokens_of_the_cpu_s_own_path(case):
    codec, clips, tokens = case
    assert len(np.unique(np.concatenate(tokens))) > 30
    assert agreement(tokens, codec.encode(clips)) >= 0.999
    assert agreement([it[[0, -1]] for it in tokens], [it[[0, -1]] for it in codec.encode(clips)]) >= 0.99


@pytest.mark.slow
def test_a_clip_s_neighbours_change_no_token_even_if_they_overflow_or_fail(case):
    codec, clips, tokens = case

    def broken():
        yield clips[1]
        raise BadInput("truncated", "here")

    streams = [stream for clip in reversed(clips) for stream in ([np.full(3000, 3e38, np.float32)], [clip])]
    fault, *rest = packed(codec).encode([broken(), *streams])
    assert (fault.reason, agreement(rest[::-2], tokens)) == ("truncated", 1)
    assert agreement([encode(packed(codec), [clip])[0] for clip in clips[:3]], tokens[:3]) == 1


@pytest.mark.slow
def test_packs_fill_by_frames_and_halve_on_running_out_of_memory(case, monkeypatch):
    codec, clips, tokens = case
    encoder, sizes, room = packed(codec), [], 70
    run = encoder.run

    def run_in_little_memory(pack, state):
        result = run(pack, state)  # so that the failed attempt has changed all the state that it can
        sizes.append(sum(piece.frames for piece in pack))
        if len(pack) > 1 and sizes[-1] > room:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(encoder, "run", run_in_little_memory)
    assert agreement(encode(encoder, clips[::-1]), tokens[::-1]) == 1
    assert 128 < sizes[0] <= 256
    assert room // 2 <= encoder.pack_frames < 128


@pytest.mark.slow
def test_next_pack_is_started_before_the_last_is_waited_for(case, monkeypatch):
    codec, clips, _ = case
    events = []
    monkeypatch.setattr(
        "audiotok.models.networks.packs.start_copy_to_host",
        lambda it: events.append("start") or (lambda: events.append("wait") or it.numpy()),
    )
    encode(packed(codec), clips)
    assert events[:4] == ["start", "start", "wait", "start"]


def test_no_step_mixes_devices_or_reads_a_value_back(case):
    codec, clips, _ = case
    encoder = packed(codec, "meta")  # its tensors have no values
    pack = [piece for clip in clips[:3] for piece in encoder.cut([clip])]
    assert encoder.run(pack, {}).shape == (sum(piece.frames for piece in pack), codec.geometry.codebooks)


@pytest.mark.parametrize("on_intel", [True, False])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (10, 5)])
def test_winograd_in_tiles_equals_a_plain_convolution(monkeypatch, on_intel, taps, stride):
    monkeypatch.setattr(winograd, "_mkl_is_tuned", lambda: on_intel)
    torch.manual_seed(0)
    weight, bias, x = torch.randn(7, 5, taps), torch.randn(7), torch.randn(90, 5)
    conv, state, tiles = winograd.WinogradConv(weight, bias, stride), {}, []
    for tile in x.split([30, 60]):
        padded, inner = conv.allocate_input(len(tile), state)
        inner[:] = tile
        tiles.append(conv(padded, np.empty((len(tile) // stride, 7), np.float32), state))
    plain = torch.conv1d(torch.nn.functional.pad(x.T, (taps - stride, 0)), weight, bias, stride)
    np.testing.assert_allclose(np.concatenate(tiles), plain.T, atol=1e-5)


def test_compiled_elu_is_as_exact_as_float32():
    x = np.geomspace(1e-30, 1e30, 9999, dtype=np.float32)
    x = np.concatenate([x, -x, np.linspace(-21, 1, 9999, dtype=np.float32)])
    winograd.elu(x, ours := np.empty_like(x))
    np.testing.assert_allclose(ours, torch.nn.functional.elu(torch.tensor(x).double()), rtol=3e-7)


@pytest.mark.slow
def test_lower_precision_is_asked_for_and_has_results_of_its_own(corpus, tiny_mimi):
    corpus.captioned(3)
    for precision in ({}, {"precision": "bfloat16"}):
        assert computed(corpus.run(stages={"codec": {"model": tiny_mimi, **precision}}, workers=1)) == {"codec": 3}
    assert 0.5 < agreement(*([clip["tokens"] for clip in corpus.data(version=it)] for it in (1, 2))) < 1
    with pytest.raises(audiotok.AudiotokError, match="precision is for Mimi, NanoCodec, SNAC and Qwen3"):
        audiotok.load_codec("dmel", precision="float16")


@pytest.mark.slow
def test_gpu_benchmark_runs_without_our_other_dependencies():
    absent = "av duckdb numba pandas prefect pyarrow pydantic pytest scipy sklearn soundfile soxr librosa".split()  # noqa: SIM905
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.gpu import main; main()"
    options = "--device", "cpu", "--narrow", "--clips", "2", "--precisions"
    done = subprocess.run([sys.executable, "-c", script, *options], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("smaller packs: True")) == (0, 3), done.stdout + done.stderr
