"""These tests run the Triton kernels on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import MimiModel

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.networks import kernel_selection, packs
from audiotok.models.networks.conv import PlainConv
from audiotok.models.speech.transcriber import Transcriber
from tests.support import nemo, snacs
from tests.support.corpus import sound, voice
from tests.support.references import agreement, mimi_tokens
from tests.support.seeded import TINY_MIMI, save_mimi
from tests.support.servers import ROOT

product = pytest.importorskip("audiotok.models.networks.kernels.matmul", reason="Triton is only built for Linux")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_card = pytest.mark.skipif(DEVICE == "cpu", reason="torch sees no GPU")
pytestmark = [
    pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"), reason="set TRITON_INTERPRET=1"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, of the interpreter's overflows
]


def dot_by_rows(_builder, a, b, added, *_options):
    """The interpreter's own product is OpenBLAS's, which on some processors sums a row by its place in the tile."""
    total = np.einsum("ik,kj->ij", *(np.ascontiguousarray(it.data, np.float32) for it in (a, b)))
    return type(added)(total + added.data, added.dtype.scalar)


@pytest.fixture(autouse=True)
def kernels_here(monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", dot_by_rows)
    monkeypatch.setattr(kernel_selection, "should_use_kernels", lambda device: True)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def short_mimi(tmp_path_factory):
    """Save a Mimi with frames of 12 samples and a window of 41 steps, so that the interpreter has few tiles to do."""
    sizes = {"upsampling_ratios": [3, 2], "sliding_window": 41, "codebook_size": 128, "num_quantizers": 3}
    sizes["frame_rate"] = 2000
    return save_mimi(tmp_path_factory.mktemp("short-mimi"), seconds=0.1, **TINY_MIMI | sizes)


def noise(*shape):
    return torch.randn(shape).to(DEVICE)


def errors(ours, exact):
    """Return the relative error of each row."""
    return (ours.cpu() - exact).norm(dim=1) / exact.norm(dim=1)


def exactly(x, weight, bias=None, stride=1, dilation=1):
    x, weight, bias = (None if it is None else it.cpu().double() for it in (x, weight, bias))
    return torch.conv1d(x.T[None], weight, bias, stride, 0, dilation)[0].T


@pytest.mark.parametrize("activation", [None, functional.elu, functional.leaky_relu, functional.gelu, torch.sin])
@pytest.mark.parametrize(
    ("inputs", "outputs", "taps", "stride", "dilation"), [(1, 64, 7, 1, 1), (24, 24, 11, 1, 5), (32, 160, 8, 4, 1)]
)
@pytest.mark.slow
def test_split_product_is_as_exact_as_float32(activation, inputs, outputs, taps, stride, dilation):
    x, weight, bias, gain = noise(600, inputs), noise(outputs, inputs, taps) / 8, noise(outputs), noise(outputs)
    act = activation or (lambda it: it)
    exact = exactly(functional.pad(act(x.double()), (0, 0, 5, 3)), weight, bias, stride, dilation)
    add = [noise(*exact.shape), noise(*exact.shape)]
    exact = act((exact * gain.cpu() + add[0].cpu() + add[1].cpu()) / 3)
    for kind in (product.SplitConv, PlainConv):
        conv = kind(weight, bias, stride, dilation, gain)
        ours = conv(x, before=activation, padding=(5, 3), add=add, divisor=3, after=activation)
        assert errors(ours, exact).mean() < 1e-6


def test_values_past_float16_s_range_are_as_exact_and_change_no_other_row():
    x, weight = noise(200, 40), noise(20, 40, 1) * torch.logspace(-12, 6, 20, device=DEVICE)[:, None, None]
    conv = product.SplitConv(weight)
    usual = conv(x)
    x[::4] *= torch.logspace(-3, 30, 50, device=DEVICE)[:, None]
    x[1], x[2] = torch.nan, torch.inf
    ours, exact, sizes = conv(x), exactly(x, weight), weight.abs().amax(dim=(1, 2)).cpu()
    assert errors(ours.cpu().double() / sizes, exact / sizes)[::4].max() < 1e-6
    assert torch.equal(ours[3::4], usual[3::4])
    assert not ours[1:3].isfinite().any()


@pytest.mark.slow
def test_mimi_gives_transformers_tokens_and_the_same_in_any_pack(short_mimi):
    codec = audiotok.load_codec(short_mimi, device=DEVICE)
    clips = [sound(length, 1, 24_000)[:length] for length in (1, 70 * 12 + 5, 32 * 12, 7, 100)]
    theirs = mimi_tokens(MimiModel.from_pretrained(short_mimi).eval(), clips)
    assert len(np.unique(np.concatenate(theirs))) > 30
    assert (codec.warnings, codec._encoder._quantizers[0]._fused) == ([], True)
    ours = list(codec.encode_each([clip] for clip in clips))
    assert agreement(ours, theirs) >= 0.999
    codec._encoder.pack_frames = 40  # so that a clip's window is carried from pack to pack
    _, *others = codec.encode_each([clip] for clip in [np.full(50, np.inf, np.float32), *clips[::-1]])
    assert agreement(others[::-1], ours) == 1


@pytest.mark.parametrize("settings", [{"pad_mode": "replicate"}, {"activation": "half_snake"}])
@pytest.mark.slow
def test_nanocodec_gives_the_plain_model_s_tokens(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "TRIAL_FRAMES", (2.5,))
    plain, *archive = nemo.seeded_nano(down_sample_rates=[3], **settings)
    codec = audiotok.load_codec(nemo.write_archive(tmp_path / "a.nemo", *archive), device=DEVICE)
    clips = [sound(length, 1, 22_050)[:length] for length in (70, 44)]
    assert (codec.warnings, type(codec._encoder._first_conv._matmul_conv)) == ([], product.SplitConv)
    ours = list(codec.encode_each([clip] for clip in clips))
    assert len(np.unique(np.concatenate(ours))) > 30
    assert agreement(ours, list(map(plain.tokens, clips))) >= 0.999


@pytest.mark.slow
def test_snac_gives_its_makers_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "TRIAL_FRAMES", (2.5,))
    sizes = {"encoder_dim": 32, "encoder_rates": [3], "decoder_dim": 64, "vq_strides": [2, 1], "attn_window_size": 4}
    plain = snacs.save_snac(tmp_path, codebook_size=64, **sizes)
    codec = audiotok.load_codec(tmp_path, device=DEVICE)
    clips = [sound(length, 1, 24_000)[:length] for length in (170, 44)]
    assert (codec.warnings, type(codec._encoder._last).__name__) == ([], "FusedDepthwise")
    ours = list(codec.encode_each([clip] for clip in clips))
    assert len(np.unique(np.concatenate(ours))) > 20
    assert agreement(ours, snacs.snac_tokens(plain, clips)) >= 0.999


@pytest.mark.slow
def test_whisper_on_the_kernels_gives_the_plain_path_s_words_and_the_same_bits_in_any_batch(tiny_whisper, monkeypatch):
    checkpoint = find_checkpoint(str(tiny_whisper), more=["generation_config.json"])
    fused = Transcriber(checkpoint, None, DEVICE)
    assert (fused.warnings, type(fused._decoder._model).__name__) == ([], "FusedWhisper")
    assert fused._decoder.search.slot_count >= 64
    fused._decoder.runs_ahead = True
    for table in (fused._decoder._model._audio_kv, fused._decoder._model._text_kv):
        with torch.inference_mode():
            table.fill_(torch.nan)  # No row may be read before it is written.
    step = fused._decoder._model.step
    logits = []
    fused._decoder._model.step = lambda *arguments: logits.append(step(*arguments)) or logits[-1]

    clips = [[voice("a", 0.6)], [voice("b", 1.1)]]
    together = list(fused.transcribe_in_detail(clips, [None, "de"]))
    logits_of_second = [rows[1] for rows in logits if len(rows) == 2]
    logits.clear()
    assert list(fused.transcribe_in_detail(clips[1:], ["de"])) == together[1:]
    assert len(logits_of_second) > 4
    assert all(torch.equal(row, rows[0]) for row, rows in zip(logits_of_second, logits, strict=False))

    monkeypatch.setattr(kernel_selection, "should_use_kernels", lambda device: False)
    plain = Transcriber(checkpoint, None, "cpu").transcribe_in_detail(clips, [None, "de"])
    for ours, expected in zip(together, plain, strict=True):
        assert ours.transcript.text
        assert (ours.transcript, ours.words) == (expected.transcript, expected.words)
        assert ours.confidence == pytest.approx(expected.confidence, abs=2e-4)


def test_roberta_gives_the_plain_path_s_states(tiny_clap, monkeypatch):
    fused = audiotok.load_embedder(tiny_clap, DEVICE)
    assert (fused.warnings, type(fused._roberta._layers[0]._up)) == ([], product.SplitConv)
    monkeypatch.setattr(kernel_selection, "should_use_kernels", lambda device: False)
    captions = ["rain on a roof", ""]
    for ours, plain in zip(
        *(it.encode_text(captions) for it in (fused, audiotok.load_embedder(tiny_clap))), strict=True
    ):
        np.testing.assert_allclose(ours, plain, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("missing", "triton is not installed"),
        ("unbuilt", "did not build: RuntimeError: no C compiler"),
        ("float16", "failed their check: their result is off by"),
        ("unsteady", "depends on the pack"),
        ("quantizer", "of their tokens are equal"),
    ],
)
@pytest.mark.slow
def test_plain_path_is_taken_and_the_run_says_why(fault, said, short_mimi, corpus, monkeypatch):
    def unbuilt(*_arguments, **_options):
        raise RuntimeError("no C compiler")

    convolve = product.SplitConv.__call__
    spoilt = {"float16": lambda x: x.half().float(), "unsteady": lambda x: x + 1e-8 * (len(x) % 7)}
    if fault == "missing":
        monkeypatch.delitem(sys.modules, product.__name__)
        monkeypatch.setitem(sys.modules, "triton", None)
    elif fault == "unbuilt":
        monkeypatch.setattr(product.SplitConv, "__call__", unbuilt)
    elif fault == "quantizer":
        monkeypatch.setattr(
            "audiotok.models.networks.kernels.quantizer.quantize", lambda x, codes, _: x[:, : len(codes)].int()
        )
    else:
        monkeypatch.setattr(product.SplitConv, "__call__", lambda it, x, **kw: convolve(it, spoilt[fault](x), **kw))
    monkeypatch.setattr("audiotok.runtime.workers.jobs._loaded_stages", {})
    monkeypatch.setattr(
        "audiotok.models.codecs.base.FastEncoderCodec.load",
        lambda it, _, load=audiotok.models.codecs.base.FastEncoderCodec.load: load(it, DEVICE),
    )
    samples, _ = audiotok.read_audio(corpus.clip("a.wav", 0.05, rate=24_000))
    corpus.name_clips(["a.wav"])
    [warning] = corpus.run(stages={"codec": {"model": short_mimi}})["warnings"]
    assert "plain path" in warning
    assert said in warning
    theirs = mimi_tokens(MimiModel.from_pretrained(short_mimi).eval(), [samples])
    assert agreement([corpus.data()[0]["tokens"]], theirs) >= 0.999


@pytest.mark.slow
@pytest.mark.parametrize("is_oldest_triton", [False, True])
def test_kernels_build_for_an_h100_and_use_its_tensor_cores(is_oldest_triton):
    compiled = {name: it for name, it in os.environ.items() if name != "TRITON_INTERPRET"}
    if is_oldest_triton:
        if not (oldest := ROOT / ".ci" / "older" / "triton").is_dir():
            pytest.skip(".ci/run has not installed Triton 3.2")
        compiled["PYTHONPATH"] = str(oldest)
    command = [sys.executable, "-m", "benchmarks.kernels", "--few"]
    done = subprocess.run(command, cwd=ROOT, env=compiled, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    built = {line.split()[0] for line in done.stdout.splitlines() if "on the tensor cores" in line}
    assert built == {"_convolve", "_attend", "_attend_spans", "_quantize"}
    assert "_depthwise" in done.stdout


@needs_card
def test_full_size_mimi_on_a_card_gives_the_cpu_s_tokens(full_mimi):
    clips = [sound(seconds, seconds, 24_000) for seconds in (0.03, 1.7, 12.45, 30)]
    codec = audiotok.load_codec(full_mimi, 8, "cuda")
    assert codec.warnings == []
    assert agreement(ours := codec.encode(clips), mimi_tokens(MimiModel.from_pretrained(full_mimi), clips, 8)) >= 0.999
    assert agreement(ours, [codec.encode([clip])[0] for clip in clips]) == 1


@needs_card
def test_flow_encodes_on_the_card(corpus, server, tiny_mimi):
    corpus.captioned(40)
    summary = corpus.run(stages={"codec": {"model": tiny_mimi}}, device="cuda", workers=2)
    assert (summary["rates"]["codec"]["device"], summary["warnings"]) == ("cuda", [])
    clips = [audiotok.read_audio(clip["audio"], 24_000)[0] for clip in corpus.data()]
    assert (
        agreement([it["tokens"] for it in corpus.data()], mimi_tokens(MimiModel.from_pretrained(tiny_mimi), clips))
        >= 0.999
    )
