"""No token depends on the calling process's torch settings, or on which GPU it has."""

import weakref

import numpy as np
import pytest
import torch

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.networks import kernel_selection
from audiotok.models.networks.precision import exact_float32
from audiotok.models.speech.transcriber import Transcriber
from audiotok.runtime.workers import process
from tests.support.corpus import sound, voice

PRODUCTS = {"linear", "matmul", "mm", "addmm", "addmm_", "bmm", "conv1d", "conv2d", "scaled_dot_product_attention"}


@pytest.fixture
def tf32():
    """Allow TF32, as NVIDIA's containers do."""
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.set_float32_matmul_precision("highest")


class ProductsSeen(torch.overrides.TorchFunctionMode):
    """Record, for each matrix product, whether a GPU would have been allowed to round it."""

    def __init__(self):
        super().__init__()
        self.may_round = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "__name__", "") in PRODUCTS:
            in_convolutions = torch.backends.cudnn.conv.fp32_precision == "tf32"
            self.may_round.append(torch.backends.cuda.matmul.allow_tf32 or in_convolutions)
        return function(*arguments, **keywords or {})


@pytest.mark.slow
def test_tf32_is_off_for_every_product_of_every_model_and_is_then_put_back(tf32, tiny_mimi, tiny_clap, tiny_whisper):
    embedder = audiotok.load_embedder(tiny_clap)
    for work in (
        lambda: audiotok.load_codec(tiny_mimi).encode([sound("a", 0.3, 24_000)]),
        lambda: embedder.encode_text(["rain"]),
        lambda: embedder.encode_audio([sound("a", 0.3, 48_000)]),
        lambda: list(Transcriber(find_checkpoint(str(tiny_whisper)), "en", "cpu").transcribe([[voice("a", 1)]])),
    ):
        with ProductsSeen() as seen:
            work()
        assert set(seen.may_round) == {False}
        assert torch.backends.cuda.matmul.allow_tf32


def test_tokens_are_the_same_inside_a_trainer_s_autocast(tiny_mimi):
    codec, clips = audiotok.load_codec(tiny_mimi), [sound("a", 2, 24_000)]
    with torch.autocast("cpu", torch.bfloat16):
        inside = codec.encode(clips)
    np.testing.assert_array_equal(inside, codec.encode(clips))


def test_torch_s_newer_setting_is_turned_off_and_put_back_too(tf32):
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with exact_float32():
        with exact_float32():
            pass
        assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cuda.matmul.allow_tf32) == ("ieee", False)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_kernels_are_checked_with_tf32_off(tf32, monkeypatch):
    monkeypatch.setattr(kernel_selection, "should_use_kernels", lambda device: True)
    allowed = []
    kernel_selection.build_fastest(
        "model", "cpu", str, lambda *_: allowed.append(torch.backends.cuda.matmul.allow_tf32)
    )
    assert allowed == [False]


@pytest.mark.parametrize(("capability", "wanted"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_kernels_are_for_sm_80_and_later(monkeypatch, capability, wanted):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert kernel_selection.should_use_kernels("cuda:1") == wanted


@pytest.mark.parametrize("kernels_agree", [True, False])
def test_large_model_has_one_copy_of_its_weights_at_a_time(monkeypatch, kernels_agree):
    class Model:
        def __init__(self, fused):
            assert not alive
            alive.add(self)
            self.fused = fused

    alive = weakref.WeakSet()
    monkeypatch.setattr(kernel_selection, "should_use_kernels", lambda device: True)
    model, warnings = kernel_selection.build_fastest_with_one_copy(
        "model", "cpu", Model, lambda model: torch.ones(2) + (model.fused and not kernels_agree)
    )
    assert (model.fused, ["off by" in warning for warning in warnings]) == (kernels_agree, [True] * (not kernels_agree))


def test_worker_makes_its_own_card_the_current_one(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for device in ("cpu", "cuda:3", "cuda:3"):
        process._select_gpu(device)
    assert chosen == ["cuda:3"]
